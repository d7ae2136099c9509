// The calls, as the client, the merge service and the shards all see them. proto/shardattn/v1 documents
// each field.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "kernels/types/mask.h"
#include "model/cache_spec.h"
#include "model/span.h"
#include "model/tensor.h"

namespace shardattn {

enum class Phase : uint8_t { kInferred, kPrefill, kDecode };

// A decode step adds one token, or a few draft tokens.
inline constexpr int32_t kMaxDecodeTokens = 16;

struct Entry {
  PositionRange range() const { return {position, position + tokens}; }

  Phase PhaseGiven(Phase phase) const {
    if (phase != Phase::kInferred) return phase;
    return position > 0 && tokens <= kMaxDecodeTokens ? Phase::kDecode : Phase::kPrefill;
  }

  std::string sequence;
  int32_t length = 0;
  int32_t position = 0;
  int32_t tokens = 0;
  Epoch epoch = 0;
  Epoch previous_epoch = 0;
};

// What a call does to one layer, whether it is sent to a merge service or to a shard.
struct LayerWork {
  float ScaleFor(const CacheSpec& cache) const {
    return scale.value_or(static_cast<float>(1 / std::sqrt(cache.head_dim)));
  }

  // Only for a call with Q.
  TensorShape OutShape(const CacheSpec& cache) const {
    return {out_dtype.value_or(q->shape.dtype), q->shape.tokens, q->shape.heads, cache.value_dim};
  }

  // The room that the result takes, with its LSE. None if the call only stores.
  size_t ResultBytes(const CacheSpec& cache) const { return q ? StateBytes(OutShape(cache)) : 0; }

  int32_t layer = 0;
  std::optional<Tensor> q;
  std::optional<Tensor> k;
  std::optional<Tensor> v;
  bool resend = false;
  std::optional<float> scale;
  Mask mask;
  std::optional<DType> out_dtype;
  Room room;  // For the result, if it fits.
};

struct AttendRequest : LayerWork {
  std::string cache;
  std::vector<Entry> entries;
  Phase phase = Phase::kInferred;
};

struct ShardEntry {
  std::string sequence;
  Spans writes;
  PositionRange queries;
  PositionRanges keys;
};

struct ShardRequest : LayerWork {
  CacheSpec cache;
  std::vector<ShardEntry> entries;
};

struct ShardReply {
  AttentionState state;
  std::vector<Spans> covered;  // For each entry.
};

}  // namespace shardattn
