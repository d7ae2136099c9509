// Where and when asynchronous code runs. The merge and shard logic see time and threads only through this.
#pragma once

#include <chrono>

#include "absl/functional/any_invocable.h"

namespace shardattn {

using Duration = std::chrono::steady_clock::duration;
using Time = std::chrono::steady_clock::time_point;

// A clock, and a queue of callbacks that run one at a time.
class Executor {
 public:
  virtual ~Executor() = default;

  // Thread-safe.
  virtual Time Now() const = 0;

  // Runs `callback` later, never from within this call. Thread-safe.
  virtual void Post(absl::AnyInvocable<void()> callback) = 0;

  // Calls `done` between callbacks, without sleeping, until it returns true. Call it on this executor.
  virtual void PollUntil(absl::AnyInvocable<bool()> done) = 0;
};

}  // namespace shardattn
