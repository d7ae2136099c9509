#include "proto/wire/event_loop.h"

#include <grpc/support/time.h>
#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <thread>

#include "absl/synchronization/mutex.h"
#include "base/cores.h"

namespace shardattn::wire {

EventLoop::EventLoop(std::unique_ptr<grpc::CompletionQueue> queue, Duration poll_time)
    : queue_(std::move(queue)), poll_time_(poll_time), alarm_(std::make_unique<grpc::Alarm>()) {
  // Distributions ship Abseil with the deadlock detector of its debug builds, which slows every lock in gRPC.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

EventLoop::EventLoop(Duration poll_time) : EventLoop(std::make_unique<grpc::CompletionQueue>(), poll_time) {}

EventLoop::~EventLoop() {
  const std::scoped_lock lock(mutex_);  // The thread that posted the last callback may not have left Post().
  queue_->Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_->Next(&tag, &ok);) {
  }
}

void EventLoop::RunUntil(absl::FunctionRef<bool()> done) {
  Time last_work = Now();
  bool worked = false;
  while (!done()) {
    worked |= RunPosted();
    worked |= RunPolls();
    const Time now = Now();
    RunTimers(now);
    if (done()) return;
    if (worked) last_work = now;
    const bool may_sleep = polls_.empty() && !MayPoll(last_work);
    worked = TakeEvent(may_sleep);
    if (!worked && !may_sleep && polls_.empty()) Yield();
  }
}

void EventLoop::AwaitBriefly(absl::FunctionRef<bool()> done) {
  for (const Time start = Now(); !done() && MayPoll(start);) Yield();
}

bool EventLoop::MayPoll(Time since) const {
  const Time now = Now();
  return now < since + poll_time_ && now >= contended_until_.load(std::memory_order_relaxed);
}

// If the core goes to another thread, polling is taking time from work, and stops for a multiple of that
// long.
void EventLoop::Yield() {
  constexpr Duration kUncontended = std::chrono::microseconds(20);
  constexpr int kBackoff = 8;
  const Time start = Now();
  std::this_thread::yield();
  const Duration away = Now() - start;
  if (away > kUncontended) contended_until_.store(start + kBackoff * away, std::memory_order_relaxed);
}

void EventLoop::Post(std::move_only_function<void()> callback) {
  const std::scoped_lock lock(mutex_);
  posted_.push_back(std::move(callback));
  has_posted_.store(true, std::memory_order_relaxed);
  if (sleeping_ && !std::exchange(alarm_set_, true))
    alarm_->Set(queue_.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), alarm_.get());
}

bool EventLoop::RunPosted() {
  if (!has_posted_.load(std::memory_order_relaxed)) return false;
  std::unique_lock lock(mutex_);
  auto posted = std::exchange(posted_, {});
  has_posted_.store(false, std::memory_order_relaxed);
  lock.unlock();
  for (auto& callback : posted) callback();
  return true;
}

bool EventLoop::RunPolls() {
  bool any_done = false;
  for (size_t i = 0; i < polls_.size();) {
    std::move_only_function<bool()> done = std::move(polls_[i]);  // It may add to the list.
    if (done()) {
      polls_.erase(polls_.begin() + static_cast<ptrdiff_t>(i));
      any_done = true;
    } else {
      polls_[i++] = std::move(done);
    }
  }
  return any_done;
}

bool EventLoop::TakeEvent(bool may_sleep) {
  gpr_timespec deadline = gpr_time_0(GPR_CLOCK_MONOTONIC);
  if (may_sleep) {
    const std::scoped_lock lock(mutex_);
    sleeping_ = posted_.empty();
    const std::optional<Time> timer = NextTimer();
    if (sleeping_ && !timer) {
      deadline = gpr_inf_future(GPR_CLOCK_MONOTONIC);
    } else if (sleeping_) {
      const std::chrono::nanoseconds wait = *timer - Now();
      deadline = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(wait.count(), GPR_TIMESPAN));
    }
  }
  void* tag = nullptr;
  bool ok = false;
  const bool got = queue_->AsyncNext(&tag, &ok, deadline) == grpc::CompletionQueue::GOT_EVENT;
  const bool woken = got && tag == alarm_.get();
  if (may_sleep || woken) {
    const std::scoped_lock lock(mutex_);
    sleeping_ = false;
    alarm_set_ &= !woken;
  }
  if (got && !woken) static_cast<Operation*>(tag)->Set(ok);
  return got;
}

Duration DefaultPollTime() { return std::chrono::milliseconds(UsableCores() >= 8 ? 2 : 0); }

}  // namespace shardattn::wire
