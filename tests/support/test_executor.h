#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "base/context.h"
#include "base/task.h"

namespace shardattn::testing {

// Runs on the test's own thread, with a clock that moves only when it is told to.
class TestExecutor final : public Executor {
 public:
  Time Now() const override { return now_; }
  void Advance(Duration time) { now_ = Now() + time; }

  void Post(std::move_only_function<void()> callback) override {
    const std::scoped_lock lock(mutex_);
    callbacks_.push_back(std::move(callback));
    posted_.notify_one();
  }

  void PollUntil(std::move_only_function<bool()> done) override {
    Post([this, done = std::move(done)]() mutable {
      if (!done()) PollUntil(std::move(done));
    });
  }

  template <class Predicate>
  void RunUntil(Predicate done) {
    while (!done()) {
      std::unique_lock lock(mutex_);
      // Spinning would take a core from the CPU backend. Another thread may make `done` true without posting.
      if (callbacks_.empty()) posted_.wait_for(lock, std::chrono::microseconds(200));
      auto callbacks = std::exchange(callbacks_, {});
      lock.unlock();
      for (auto& callback : callbacks) callback();
      RunTimers(Now());
    }
  }

  template <class T>
  T Run(Task<T> task) {
    std::optional<T> result;
    TaskGroup group;
    group.Start(StoreResult(std::move(task), result));
    RunUntil([&] { return result.has_value(); });
    return *std::move(result);
  }

  // For a call with a minute to live.
  Context context() { return {this, Now() + std::chrono::minutes(1), &never_}; }

 private:
  std::atomic<Time> now_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::move_only_function<void()>> callbacks_;
  Cancellation never_;
};

}  // namespace shardattn::testing
