// What every step of a call carries along: its executor, its deadline and word of its cancellation.
#pragma once

#include <atomic>
#include <functional>
#include <list>

#include "base/executor.h"
#include "base/status.h"
#include "base/task.h"

namespace shardattn {

class Trace;
struct Meters;

// Tells work that nobody wants its result any more. Only cancelled() is thread-safe.
class Cancellation {
 public:
  // Calls `callback` if Cancel() happens while this object lives.
  class Watch {
   public:
    Watch(Cancellation& cancellation, std::move_only_function<void()> callback)
        : watches_(&cancellation.watches_),
          place_(watches_->insert(watches_->end(), this)),
          callback_(std::move(callback)) {}
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch() {
      if (watches_ != nullptr) watches_->erase(place_);
    }

   private:
    friend Cancellation;
    std::list<Watch*>* watches_;
    std::list<Watch*>::iterator place_;
    std::move_only_function<void()> callback_;
  };

  // The callbacks may destroy watches, but not this object.
  void Cancel() {
    cancelled_.store(true, std::memory_order_relaxed);
    while (!watches_.empty()) {
      Watch* watch = watches_.front();
      watches_.pop_front();
      watch->watches_ = nullptr;
      auto callback = std::move(watch->callback_);
      callback();
    }
  }

  bool cancelled() const { return cancelled_.load(std::memory_order_relaxed); }

 private:
  std::atomic<bool> cancelled_ = false;
  std::list<Watch*> watches_;
};

// Cheap to copy. What it points to outlives the call.
struct Context {
  // OK while the call is still wanted. Thread-safe.
  Status Check() const {
    if (cancellation->cancelled()) return absl::CancelledError("the call was cancelled");
    if (executor->Now() >= deadline) return absl::DeadlineExceededError("the call's deadline passed");
    return absl::OkStatus();
  }

  Context Within(Duration timeout) const {
    return {executor, std::min(deadline, executor->Now() + timeout), cancellation, trace, meters};
  }

  Executor* executor;
  Time deadline;
  Cancellation* cancellation;
  const Trace* trace = nullptr;  // If the caller gave one. It goes along to every server that is called.
  Meters* meters = nullptr;      // The executor's own, if metrics are on.
};

// Returns after `time`, or sooner if the call ends, with what Check() then says.
inline Task<Status> Sleep(Context context, Duration time) {
  CO_RETURN_IF_ERROR(context.Check());
  Completion<bool> over;
  const Executor::Timer timer(*context.executor, context.Within(time).deadline, [&over] { over.Set(true); });
  const Cancellation::Watch watch(*context.cancellation, [&over] { over.Set(true); });
  co_await over;
  co_return context.Check();
}

}  // namespace shardattn
