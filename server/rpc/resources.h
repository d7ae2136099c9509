// What the calls of a process draw on.
#pragma once

#include <atomic>
#include <memory>

#include "base/arena.h"
#include "kernels/device.h"
#include "server/metrics/logs.h"
#include "server/metrics/registry.h"
#include "server/rpc/access.h"

namespace shardattn::rpc {

// A bound on a sum. Thread-safe.
class Budget {
 public:
  // Gives its amount back when destroyed.
  using Share = std::unique_ptr<void, std::move_only_function<void(void*)>>;

  explicit Budget(size_t limit) : limit_(limit) {}

  size_t limit() const { return limit_; }
  size_t used() const { return used_; }

  // Null if the limit would be passed.
  Share Take(size_t amount) {
    Share share(this, [this, amount](void* /*self*/) { used_ -= amount; });
    if (used_.fetch_add(amount) + amount > limit_) share.reset();
    return share;
  }

 private:
  const size_t limit_;
  std::atomic<size_t> used_ = 0;
};

// Shared, because gRPC can let go of a message, and with it a region, at any time.
struct Resources {
  std::shared_ptr<Access> access;
  std::unique_ptr<Device> device;
  std::shared_ptr<Arena> arena;
  std::unique_ptr<Pin> arena_pin;

  Budget open_calls;     // A stream counts as one.
  Budget request_bytes;  // Of the calls being served.
  Budget region_bytes;
  Budget gpu_region_bytes;

  size_t max_message_bytes;
  Duration default_timeout;

  std::unique_ptr<MeterRegistry> meters;  // Null if metrics are off.
  CallLog call_log;
};

}  // namespace shardattn::rpc
