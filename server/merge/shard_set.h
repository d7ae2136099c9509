#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "server/shard/shard.h"

namespace shardattn {

inline constexpr size_t kMaxShards = 64;

// The shards of a group, numbered from 0, with what their latest answers say of them. Thread-safe once built.
class ShardSet {
 public:
  // `shard` outlives this object. It has at least one of the two roles.
  void Add(Shard& shard, bool prefill, bool decode) {
    if (prefill) prefill_.push_back(size());
    if (decode) decode_.push_back(size());
    members_.emplace_back(shard);
  }

  int size() const { return static_cast<int>(members_.size()); }
  Shard& operator[](int index) const { return members_[index].shard; }

  // Those that store the tokens of `phase`. A group that lacks one role uses the other for both.
  const std::vector<int>& For(Phase phase) const {
    return decode_.empty() || (phase == Phase::kPrefill && !prefill_.empty()) ? prefill_ : decode_;
  }

  bool reachable(int index) const { return members_[index].reachable.load(std::memory_order_relaxed); }

  // Notes how a call to the shard ended, and returns the status with the shard's name.
  Status Heard(int index, const Status& status) {
    if (status.ok() || absl::IsUnavailable(status))
      members_[index].reachable.store(status.ok(), std::memory_order_relaxed);
    return status.ok() ? status
                       : Error(status.code(), "shard ", (*this)[index].name(), ": ", status.message());
  }

  // Awaits call(shard) on all of them at once.
  template <class Call>
  auto AskAll(Call call) const {
    std::vector<decltype(call(members_[0].shard))> tasks;
    tasks.reserve(members_.size());
    for (const Member& member : members_) tasks.push_back(call(member.shard));
    return WhenAll(std::move(tasks));
  }

 private:
  struct Member {
    explicit Member(Shard& shard) : shard(shard) {}
    Shard& shard;
    std::atomic<bool> reachable = true;
  };

  std::deque<Member> members_;
  std::vector<int> prefill_;
  std::vector<int> decode_;
};

}  // namespace shardattn
