// Coroutines. A task and everything it awaits run on one executor, so nothing here is thread-safe.
#pragma once

#include <coroutine>
#include <cstddef>
#include <exception>
#include <optional>
#include <utility>

namespace shardattn {

namespace internal {

template <class T>
struct TaskResult {
  void return_value(T result) { value.emplace(std::move(result)); }
  T Take() { return std::move(*value); }
  std::optional<T> value;
};

template <>
struct TaskResult<void> {
  void return_void() {}
  void Take() {}
};

}  // namespace internal

// A coroutine that starts when it is awaited. What it takes by reference must outlive the await.
template <class T = void>
class [[nodiscard]] Task {
 public:
  struct promise_type : internal::TaskResult<T> {
    struct ResumeAwaiter : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> self) noexcept {
        return self.promise().awaiter;
      }
    };

    Task get_return_object() { return Task(std::coroutine_handle<promise_type>::from_promise(*this)); }
    std::suspend_always initial_suspend() noexcept { return {}; }
    ResumeAwaiter final_suspend() noexcept { return {}; }
    void unhandled_exception() { std::terminate(); }

    std::coroutine_handle<> awaiter;
  };

  Task(Task&& other) noexcept : self_(std::exchange(other.self_, {})) {}
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (self_) self_.destroy();
  }

  bool await_ready() const noexcept { return false; }
  std::coroutine_handle<> await_suspend(std::coroutine_handle<> awaiter) noexcept {
    self_.promise().awaiter = awaiter;
    return self_;
  }
  T await_resume() { return self_.promise().Take(); }

 private:
  explicit Task(std::coroutine_handle<promise_type> self) : self_(self) {}

  std::coroutine_handle<promise_type> self_;
};

// The result type of a coroutine that starts at once and frees itself when it ends.
struct Detached {
  struct promise_type {
    Detached get_return_object() { return {}; }
    std::suspend_never initial_suspend() noexcept { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }
  };
};

// A value that arrives once, for one awaiter. Set() runs the awaiter, which may destroy this object.
template <class T>
class Completion {
 public:
  Completion() = default;
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;

  void Set(T value) {
    value_.emplace(std::move(value));
    if (awaiter_) std::exchange(awaiter_, {}).resume();
  }

  auto operator co_await() {
    struct Awaiter {
      bool await_ready() const { return self.value_.has_value(); }
      void await_suspend(std::coroutine_handle<> awaiter) { self.awaiter_ = awaiter; }
      T await_resume() { return std::move(*self.value_); }
      Completion& self;
    };
    return Awaiter{*this};
  }

 private:
  std::optional<T> value_;
  std::coroutine_handle<> awaiter_;
};

// Lets coroutines wait for a change of state: `while (!ready) co_await condition.Wait();`.
class Condition {
 public:
  auto Wait() {
    struct Awaiter : std::suspend_always {
      void await_suspend(std::coroutine_handle<> waiter) { self.waiters_.push_back(waiter); }
      Condition& self;
    };
    return Awaiter{{}, *this};
  }

  // Runs the waiters in their order of arrival. The last of them may destroy this object.
  void NotifyAll() {
    for (const std::coroutine_handle<> waiter : std::exchange(waiters_, {})) waiter.resume();
  }

 private:
  std::vector<std::coroutine_handle<>> waiters_;
};

// Runs tasks side by side. Its owner awaits Join() before destroying it.
class TaskGroup {
 public:
  // Runs `task` up to its first suspension before returning.
  Detached Start(Task<> task) {
    ++running_;
    {
      Task<> owned = std::move(task);  // Its arguments must be gone before a joiner runs.
      co_await std::move(owned);
    }
    --running_;
    ended_.NotifyAll();
  }

  // Waits until at most `running` tasks remain.
  Task<> Join(size_t running = 0) {
    while (running_ > running) co_await ended_.Wait();
  }

  size_t running() const { return running_; }

 private:
  size_t running_ = 0;
  Condition ended_;
};

// Awaits `task` and stores its result, which makes any task fit a TaskGroup.
template <class T, class Slot>
Task<> StoreResult(Task<T> task, Slot& slot) {
  slot = co_await std::move(task);
}

}  // namespace shardattn
