// Where and when asynchronous code runs. The merge and shard logic see time and threads only through this.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>

namespace shardattn {

using Duration = std::chrono::steady_clock::duration;
using Time = std::chrono::steady_clock::time_point;

// A clock, and a queue of callbacks that run one at a time.
class Executor {
 public:
  // Calls `callback` on the executor at `time`, unless it is destroyed first. Make and destroy it there.
  class Timer {
   public:
    Timer(Executor& executor, Time time, std::move_only_function<void()> callback)
        : executor_(&executor),
          place_(executor.timers_.emplace(time, this)),
          callback_(std::move(callback)) {}
    Timer(const Timer&) = delete;
    Timer& operator=(const Timer&) = delete;
    ~Timer() {
      if (executor_ != nullptr) executor_->timers_.erase(place_);
    }

   private:
    friend Executor;
    Executor* executor_;
    std::multimap<Time, Timer*>::iterator place_;
    std::move_only_function<void()> callback_;
  };

  virtual ~Executor() = default;

  // Thread-safe.
  virtual Time Now() const = 0;

  // Runs `callback` later, never from within this call. Thread-safe.
  virtual void Post(std::move_only_function<void()> callback) = 0;

  // Calls `done` between callbacks, without sleeping, until it returns true. Call it on this executor.
  virtual void PollUntil(std::move_only_function<bool()> done) = 0;

 protected:
  std::optional<Time> NextTimer() const {
    return timers_.empty() ? std::nullopt : std::optional(timers_.begin()->first);
  }

  void RunTimers(Time now) {
    while (!timers_.empty() && timers_.begin()->first <= now) {
      Timer& timer = *timers_.begin()->second;
      timers_.erase(timers_.begin());
      timer.executor_ = nullptr;
      auto callback = std::move(timer.callback_);
      callback();
    }
  }

 private:
  std::multimap<Time, Timer*> timers_;
};

}  // namespace shardattn
