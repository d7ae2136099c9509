#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/executor.h"
#include "base/task.h"

namespace grpc {
class Alarm;
class CompletionQueue;
}  // namespace grpc

namespace shardattn::wire {

// Every tag on an event loop's queue is one of these: start the operation with its address, then await it.
using Operation = Completion<bool>;

// A gRPC completion queue as an executor. One thread at a time runs it, and a call stays on it
// from its first byte to its last, because waking another thread costs more than a small kernel.
class EventLoop final : public Executor {
 public:
  // After each event the loop polls for `poll_time` before it sleeps.
  EventLoop(std::unique_ptr<grpc::CompletionQueue> queue, Duration poll_time);
  explicit EventLoop(Duration poll_time);

  // No operation may be pending.
  ~EventLoop() override;

  grpc::CompletionQueue* queue() const { return queue_.get(); }

  // Runs the loop on this thread. Another thread that makes `done` true must then Post() something.
  void RunUntil(absl::FunctionRef<bool()> done);

  // Polls `done`, without running the loop, for as long as the loop itself would poll. Thread-safe.
  void AwaitBriefly(absl::FunctionRef<bool()> done);

  // Lets the loop's other work go first.
  auto Defer() {
    struct Awaiter : std::suspend_always {
      void await_suspend(std::coroutine_handle<> self) {
        loop.Post([self] { self.resume(); });
      }
      EventLoop& loop;
    };
    return Awaiter{{}, *this};
  }

  Time Now() const override { return std::chrono::steady_clock::now(); }
  void Post(std::move_only_function<void()> callback) override;
  void PollUntil(std::move_only_function<bool()> done) override { polls_.push_back(std::move(done)); }

 private:
  bool MayPoll(Time since) const;
  void Yield();
  bool RunPosted();
  bool RunPolls();
  bool TakeEvent(bool may_sleep);

  const std::unique_ptr<grpc::CompletionQueue> queue_;
  const Duration poll_time_;
  std::atomic<Time> contended_until_;
  std::vector<std::move_only_function<bool()>> polls_;

  std::mutex mutex_;
  std::vector<std::move_only_function<void()>> posted_;
  std::atomic<bool> has_posted_ = false;
  bool sleeping_ = false;
  bool alarm_set_ = false;
  const std::unique_ptr<grpc::Alarm> alarm_;
};

// Polling saves tens of microseconds a hop, but only where it takes no core from the work.
Duration DefaultPollTime();

}  // namespace shardattn::wire
