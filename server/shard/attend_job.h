#pragma once

#include <memory>

#include "base/context.h"
#include "server/cache/paged_cache.h"
#include "server/shard/launch.h"
#include "server/shard/result_buffer.h"

namespace shardattn {

// One call's way through the device: its writes, then its queries, over as many launches as they need.
//
// Pages are looked up when a launch is put together, not when the call arrives, so what a reply says it
// covered is what the kernel read.
class AttendJob {
 public:
  // `request` is valid and outlives the job.
  AttendJob(const Context& context, std::shared_ptr<PagedCache> cache, const ShardRequest& request);

  // Brings the tensors within the device's reach.
  Status Stage(Arena& arena);

  const Context& context() const { return context_; }
  Pool& pool() const { return cache_->pool(); }

  // Whether it is a decode step, which goes ahead of prefill.
  bool urgent() const { return urgent_; }

  bool CanShareLaunch(const AttendJob& other) const;

  // The device queue calls these under its lock, in this order, for each launch until done().
  void AddWrites(Launch& launch);
  void AddQueries(Launch& launch);

  void Fail(const Status& status) { status_.Update(status); }
  bool done() const { return !status_.ok() || (written_ && entry_ == request_.entries.size()); }

  // Once the job's last launch has finished.
  StatusOr<ShardReply> TakeReply();

 private:
  Status AddSlice(Launch& launch, const ShardEntry& entry);

  const Context context_;
  const std::shared_ptr<PagedCache> cache_;
  const ShardRequest& request_;
  bool urgent_ = true;

  absl::Cord q_;
  absl::Cord k_;
  absl::Cord v_;
  ResultBuffer result_;
  std::vector<Spans> covered_;
  Status status_;

  bool written_ = false;
  size_t entry_ = 0;   // The next query is this entry's...
  int32_t query_ = 0;  // ...with this index in it...
  int32_t token_ = 0;  // ...and this index in Q.
};

}  // namespace shardattn
