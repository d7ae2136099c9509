#include "server/merge/placement.h"

#include <algorithm>

namespace shardattn {
namespace {

// FNV-1a. Unlike std::hash and absl::Hash, it is the same in every process.
uint32_t StableHash(const std::string& text) {
  uint32_t hash = 2166136261;
  for (const unsigned char byte : text) hash = (hash ^ byte) * 16777619;
  return hash;
}

// The candidate at `turn`, or the next that is reachable. If none is, the call will find out whether it is
// back.
int Choose(const ShardSet& shards, const std::vector<int>& candidates, size_t turn) {
  for (size_t i = 0; i < candidates.size(); ++i) {
    const int shard = candidates[(turn + i) % candidates.size()];
    if (shards.reachable(shard)) return shard;
  }
  return candidates[turn % candidates.size()];
}

}  // namespace

PlacedSpans Place(const ShardSet& shards, const Entry& entry, Phase phase, int32_t span_tokens) {
  phase = entry.PhaseGiven(phase);
  const std::vector<int>& candidates = shards.For(phase);
  const int64_t step = phase == Phase::kPrefill ? span_tokens : kMaxPosition;
  const size_t first_turn = StableHash(entry.sequence);
  PlacedSpans placed;
  for (PositionRange rest = entry.range(); !rest.empty(); rest.begin = placed.back().span.range.end) {
    const int64_t turn = rest.begin / step;
    const auto end = static_cast<int32_t>(std::min<int64_t>(rest.end, (turn + 1) * step));
    const int shard = Choose(shards, candidates, first_turn + turn);
    if (!placed.empty() && placed.back().shard == shard) {
      placed.back().span.range.end = end;
    } else {
      placed.push_back(
          {shard, {{rest.begin, end}, entry.epoch, placed.empty() ? entry.previous_epoch : entry.epoch}});
    }
  }
  return placed;
}

}  // namespace shardattn
