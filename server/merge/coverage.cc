#include "server/merge/coverage.h"

#include <algorithm>
#include <optional>

namespace shardattn {

StatusOr<PositionRanges> Uncovered(PositionRange visible, Epoch last_epoch, std::span<Span> covered) {
  std::ranges::sort(covered, std::greater(), [](const Span& span) { return span.range.begin; });
  PositionRanges missing;
  const auto lacks = [&](PositionRange range) {
    if (!missing.empty() && missing.back().begin == range.end) {
      missing.back().begin = range.begin;
    } else {
      missing.push_back(range);
    }
  };

  // From the last position back, since each span names the epoch before it. Past a gap that epoch is unknown.
  int32_t end = visible.end;
  std::optional<Epoch> epoch = last_epoch;
  for (const Span& span : covered) {
    if (span.range.empty() || span.range.end > end || span.range.begin < visible.begin) {
      return Error(StatusCode::kInternal, "a shard answered for positions ", Describe({span.range}),
                   ", which it was not asked for");
    }
    if (span.range.end < end) {
      lacks({span.range.end, end});
      epoch.reset();
    }
    const bool stale = epoch.value_or(span.epoch) != span.epoch;
    if (stale) lacks(span.range);
    epoch = stale ? std::nullopt : std::optional(span.previous_epoch);
    end = span.range.begin;
  }
  if (end > visible.begin) lacks({visible.begin, end});
  std::ranges::reverse(missing);
  return missing;
}

}  // namespace shardattn
