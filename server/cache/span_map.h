#pragma once

#include <optional>
#include <vector>

#include "base/status.h"
#include "model/span.h"

namespace shardattn {

// Which tokens one shard holds of one layer of one sequence, and at which epochs. The shard keeps the truth
// in one of these, and the merge service a copy. Epochs never fall from one span to the next.
//
// A run is a stretch of spans that touch and whose epochs chain. Finding one takes a binary search however
// many spans it has, so rewrites do not slow later calls down.
class SpanMap {
 public:
  // ABORTED if later work has replaced what `write` would store. ALREADY_EXISTS if it would give a position
  // a second content at one epoch, which a resend does not.
  Status Check(const Span& write, bool resend) const;

  // Adds a span that passed Check(), and erases lower epochs from its first position on.
  // Returns whether any token that was held is replaced or erased.
  bool Write(Span write);

  // The longest run whose last position is `end` - 1.
  std::optional<Span> RunEndingAt(int32_t end) const;

  // Appends the runs within `range`, in order.
  void RunsIn(PositionRange range, Spans& runs) const;

  // The last span that ends before `end` and has at most `epoch`.
  std::optional<Span> LastBefore(int32_t end, Epoch epoch) const;

  bool HoldsAny(PositionRange range) const;
  Spans spans() const;

 private:
  struct Held : Span {
    size_t run_start = 0;  // The index of the first span of its run.
  };

  // The index of the first span that holds `position` or a later one.
  size_t From(int32_t position) const;

  std::vector<Held> spans_;
};

}  // namespace shardattn
