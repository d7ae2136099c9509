#pragma once

#include "base/status.h"
#include "model/span.h"

namespace shardattn {

// Proves, from what the shards say they read, that a query's visible positions were each attended exactly
// once, as the caller last wrote them. It trusts nothing else: not the directory, and not the request.
class Coverage {
 public:
  // `last_epoch` is that of the last visible token.
  Coverage(PositionRange visible, Epoch last_epoch) : visible_(visible), last_epoch_(last_epoch) {}

  void Add(const Spans& covered) { covered_.insert(covered_.end(), covered.begin(), covered.end()); }

  // The positions that no shard answered for, or answered for at another epoch, in order. An error if a span
  // overlaps another or lies outside the visible positions, which would weigh tokens wrongly.
  StatusOr<PositionRanges> Missing();

 private:
  PositionRange visible_;
  Epoch last_epoch_;
  absl::InlinedVector<Span, 4> covered_;
};

}  // namespace shardattn
