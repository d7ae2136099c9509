#pragma once

#include "absl/container/inlined_vector.h"
#include "model/requests.h"
#include "server/merge/shard_set.h"

namespace shardattn {

// A span, and the shard that holds it or is to.
struct PlacedSpan {
  int shard;
  Span span;
};
using PlacedSpans = absl::InlinedVector<PlacedSpan, 4>;

inline constexpr int32_t kDefaultSpanTokens = 4096;

// Chooses where an entry's new tokens go. Prompts are dealt to the prefill shards `span_tokens` at a time;
// generated tokens all go to one decode shard. While the same shards are reachable the choice depends only
// on the id and the position, so every layer, resend and merge service makes the same one.
PlacedSpans Place(const ShardSet& shards, const Entry& entry, Phase phase, int32_t span_tokens);

}  // namespace shardattn
