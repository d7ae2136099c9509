// The work that a device is given. Pointers refer to memory that the device can reach, aligned to 16 bytes.
// Nothing here is checked again: callers validate first.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "kernels/types/dtype.h"
#include "kernels/types/limits.h"
#include "kernels/types/mask.h"
#include "kernels/types/range.h"

namespace shardattn {

// In memory a pool is [layer][page][KV head][K, then V]. These are its strides, in bytes.
struct PoolStrides {
  // Where the keys of one head of one page start.
  SHARDATTN_HOST_DEVICE size_t Offset(uint32_t layer_index, uint32_t page_index, uint32_t kv_head) const {
    return layer_index * layer + size_t{page_index} * page + size_t{kv_head} * head;
  }

  size_t layer;
  uint32_t page;
  uint32_t head;
  uint32_t values;  // From a head's keys to its values.
};

struct PoolShape {
  PoolStrides strides() const {
    const auto keys = static_cast<uint32_t>(kPageTokens * RowBytes(dtype, head_dim));
    const auto head = static_cast<uint32_t>(keys + kPageTokens * RowBytes(dtype, value_dim));
    const uint32_t page = kv_heads * head;
    return {.layer = static_cast<size_t>(pages) * page, .page = page, .head = head, .values = keys};
  }
  size_t bytes() const { return layers * strides().layer; }

  DType dtype = DType::kBFloat16;
  int32_t layers = 0;
  int32_t pages = 0;
  int32_t kv_heads = 0;
  int32_t head_dim = 0;   // Of Q and K. A multiple of 8, at most kMaxHeadDim.
  int32_t value_dim = 0;  // Of V and O. Likewise.
};

// Consecutive tokens within one page, whose number is below 2^26.
class alignas(8) Tile {
 public:
  Tile() = default;
  Tile(int32_t page, PositionRange positions)
      : page_and_size_(static_cast<uint32_t>(page) * kPageTokens + positions.size() - 1),
        begin_(positions.begin) {}

  SHARDATTN_HOST_DEVICE int32_t page() const { return static_cast<int32_t>(page_and_size_ / kPageTokens); }
  SHARDATTN_HOST_DEVICE int32_t size() const {
    return static_cast<int32_t>(page_and_size_ % kPageTokens) + 1;
  }
  SHARDATTN_HOST_DEVICE PositionRange positions() const { return {begin_, begin_ + size()}; }

  // The position that slot 0 of the page stands for.
  SHARDATTN_HOST_DEVICE int32_t origin() const { return begin_ & -kPageTokens; }

  // The slots of those of the tile's tokens that lie in `visible`.
  SHARDATTN_HOST_DEVICE PositionRange slots(PositionRange visible = {0, kMaxPosition}) const {
    const PositionRange all = positions();
    return {(all.begin > visible.begin ? all.begin : visible.begin) - origin(),
            (all.end < visible.end ? all.end : visible.end) - origin()};
  }

 private:
  uint32_t page_and_size_ = 0;
  int32_t begin_ = 0;
};

// New tokens for one tile of one layer. `k` and `v` are [tile.size(), KV heads, dim] in the pool's type.
struct TileWrite {
  const std::byte* k;
  const std::byte* v;
  Tile tile;
  int32_t layer;
};

// One launch serves up to this many calls, which may differ in everything that CallIo holds.
inline constexpr int kMaxCallsPerLaunch = 32;

// The tensors of one call.
struct CallIo {
  const std::byte* q;  // [tokens, query heads, head_dim] in the pool's type.
  std::byte* out;      // [tokens, query heads, value_dim].
  float* lse;          // [tokens, query heads].
  float scale;
  int16_t layer;
  DType out_dtype;
};

// Consecutive queries of one sequence, and the keys to attend them over.
struct BatchEntry {
  bool operator==(const BatchEntry&) const = default;

  int32_t call = 0;         // Index of its CallIo.
  int32_t first_token = 0;  // Of its queries in that call's tensors.
  PositionRange queries;
  int32_t first_tile = 0;  // Its tiles are in position order and do not overlap.
  int32_t tiles = 0;
};

// A ragged batch. It names no layer and no memory, so all the layers of a step can share one plan.
struct Batch {
  bool operator==(const Batch& other) const {
    // As bytes, thousands of tiles compare several times faster.
    return query_heads == other.query_heads && mask == other.mask && entries == other.entries &&
           tiles.size() == other.tiles.size() &&
           (tiles.empty() || std::memcmp(tiles.data(), other.tiles.data(), tiles.size() * sizeof(Tile)) == 0);
  }

  int32_t query_heads = 0;  // A multiple of the pool's KV heads, at most kMaxHeads.
  Mask mask;
  std::vector<BatchEntry> entries;
  std::vector<Tile> tiles;
};

// `o` is [rows, dim]. `lse` is [rows], in natural log, with -inf for an empty row.
struct StateRows {
  const std::byte* o;
  const float* lse;
};

// The arguments of merge_attn_states. Here any `dim` is allowed, and pointers need only suit their elements.
struct MergeJob {
  std::vector<StateRows> states;  // Joined in this order. With none, the rows are empty.
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int32_t dim = 0;
  std::byte* out = nullptr;
  float* lse = nullptr;
  DType out_dtype = DType::kFloat32;  // Not kScaledInt16.
};

}  // namespace shardattn
