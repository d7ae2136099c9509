#pragma once

#include <deque>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "base/executor.h"

namespace shardattn {

// Remembers names that were freed, for long enough that a late call cannot bring them back. Not thread-safe.
class Tombstones {
 public:
  static constexpr Duration kLifetime = std::chrono::minutes(10);
  static constexpr size_t kMaxCount = 1 << 16;  // Beyond it, the oldest go early.

  void Add(const std::string& name, Time now) {
    while (!order_.empty() && (order_.size() == kMaxCount || order_.front().first + kLifetime <= now)) {
      names_.erase(order_.front().second);
      order_.pop_front();
    }
    if (names_.insert(name).second) order_.emplace_back(now, name);
  }

  bool Contains(const std::string& name) const { return names_.contains(name); }

 private:
  absl::flat_hash_set<std::string> names_;
  std::deque<std::pair<Time, std::string>> order_;
};

}  // namespace shardattn
