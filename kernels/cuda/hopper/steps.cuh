// The producer's walk over a worker's steps, and its copies by TMA.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/plan_cursor.cuh"

namespace shardattn::cuda::hopper {

// An item without tiles has one step, in which none exists.
template <int kStepTiles>
__device__ __forceinline__ int StepsOf(int tiles) {
  return CeilDiv(max(tiles, 1), kStepTiles);
}

// What the producer tells the consumers of a step. In shared memory a tile's tokens start at row 0 of its 64,
// and zeros follow.
template <int kStepTiles>
struct alignas(8) Step {
  Tile tiles[kStepTiles];
  int32_t first_head;  // The item's layer and head in page 0, counting the heads of all pages.
  int16_t count;       // Of the tiles that exist.
  int16_t masked;      // Whether any row of the block may not see all of the step's 64 · kStepTiles rows.
};

// Consecutive slots of one head of one page.
struct alignas(16) TokenRun {
  const std::byte* head;
  int first_slot;
  int count;  // May be negative.
};

// What the rows of a step's keys, or of its values, are still to be multiplied by. A row of zeros, such as
// follows a short tile's tokens, can take any factor. It is given as 0, and leaves the others even.
template <int kStepTiles>
struct alignas(16) Factors {
  // NaN unless all are equal.
  __device__ __forceinline__ float Common() const {
    const uint4 all = reinterpret_cast<const uint4&>(quarters);
    const uint32_t highest = max(__vimax3_u32(all.x, all.y, all.z), all.w);
    const uint32_t lowest = min(__vimin3_u32(all.x - 1, all.y - 1, all.z - 1), all.w - 1) + 1;  // But for 0.
    return highest == 0 ? 1 : (lowest == highest ? __uint_as_float(highest) : NAN);
  }

  // That of one of the calling lane's columns of a product.
  __device__ __forceinline__ float Of(int eighth, int column) const {
    const float2 pair = reinterpret_cast<const float2*>(tokens)[eighth * 4 + Lane() % 4];
    return column == 0 ? pair.x : pair.y;
  }

  // Each warp of a group writes its quarter.
  __device__ __forceinline__ void Write(int token, float factor) {
    if (Lane() < kStepTiles * kPageTokens / kGroupWarps) tokens[token] = factor == 0 ? 1 : factor;
    const float highest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(factor)));
    const bool even = __all_sync(kAllLanes, (factor == highest) | (factor == 0));
    if (Lane() == 0) quarters[GroupWarp()] = even ? highest : NAN;
  }

  float quarters[kGroupWarps];  // The same as Common(), for each quarter of the rows.
  float tokens[kStepTiles * kPageTokens];
};

template <bool kExist, class SomeFactors>
__device__ __forceinline__ auto FactorsIf(const SomeFactors& factors) {
  if constexpr (kExist)
    return &factors;
  else
    return nullptr;
}

// A label is written once the keys of the step three before have been released, and so its predecessor is
// free.
inline constexpr int kLabels = 4;

// The map that copies a page's slots before `end`, and zeros from there on.
__device__ __forceinline__ const CUtensorMap* MapOf(const AttendParams& params, int plane, int end) {
  return params.tensor_maps + (plane * kPageTokens + end - 1);
}

// TMA may still remember another pool's map at the same address, so a warp acquires each map before it copies
// with it. That takes as long as a load. The map of whole pages is acquired once, while the plan is on its
// way.
__device__ __forceinline__ void AcquireMap(const AttendParams& params, int plane, int end = kPageTokens) {
  const CUtensorMap* map = MapOf(params, plane, end);
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
  cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(map));
}

template <int kStepTiles>
__device__ __forceinline__ void AcquireShortMaps(const AttendParams& params, const Step<kStepTiles>& step,
                                                 int plane) {
#pragma unroll
  for (int i = 0; i < kStepTiles; ++i) {
    if (i < step.count && step.tiles[i].slots().end < kPageTokens)
      AcquireMap(params, plane, step.tiles[i].slots().end);
  }
}

// Fills a ring's empty buffer for the worker's step `index` with panels of a plane, from `first_panel` on.
template <int kStepTiles, class Buffers>
__device__ __forceinline__ void Copy(const AttendParams& params, const Step<kStepTiles>& step, uint32_t index,
                                     int plane, int first_panel, Buffers& buffers,
                                     RingBarriers<Buffers::kStages>& barriers) {
  using Hint = cute::TMA::CacheHintSm90;
  __syncwarp();
  auto& full = barriers.full[index % Buffers::kStages];
  if (cute::elect_one_sync() == 0) return kForRacecheck ? full.arrive() : void();
  full.arrive_and_expect_tx(Buffers::kBytes);
#pragma unroll
  for (int i = 0; i < kStepTiles; ++i) {
    const bool exists = i < step.count;
    const PositionRange slots = exists ? step.tiles[i].slots() : PositionRange{kPageTokens, kPageTokens};
    const CUtensorMap* map = MapOf(params, plane, slots.end);
    const int head = exists ? step.first_head + step.tiles[i].page() * params.pool.shape.kv_heads : 0;
#pragma unroll
    for (int panel = 0; panel < Buffers::kPanels; ++panel) {
      cute::SM90_TMA_LOAD_3D::copy(
          map, reinterpret_cast<uint64_t*>(&full),
          static_cast<uint64_t>(params.streams ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL),
          buffers[index] + (panel * Buffers::kTokens + i * kPageTokens) * kPanelRowBytes,
          (first_panel + panel) * kPanelRowBytes, slots.begin, head);
    }
  }
}

template <int kStepTiles>
class StepCursor {
 public:
  __device__ __forceinline__ explicit StepCursor(const AttendParams& params)
      : params_(params), cursor_(params) {}

  // Moves to the worker's next step, unless there is none.
  __device__ __forceinline__ bool Next() {
    tile_ += kStepTiles;
    // Most steps are in the same item and window of tiles, and take one jump.
    if ((tile_ % kWarpLanes != 0) & (tile_ < cursor_.tiles())) return true;
    if (tile_ > 0 && tile_ >= cursor_.tiles()) {
      if (cursor_.last()) return false;
      cursor_.NextItem();
      tile_ = 0;
    }
    cursor_.Reach(tile_);
    if (tile_ > 0) return true;
    const WorkItem item = cursor_.item();
    const PoolShape& shape = params_.pool.shape;
    unmasked_ = params_.mask.VisibleToAll(item.block.Queries(params_.heads), item.custom);
    first_head_ = params_.calls[item.block.call].layer * shape.pages * shape.kv_heads + item.block.kv_head;
    return true;
  }

  __device__ __forceinline__ int count() const { return min(cursor_.tiles() - tile_, kStepTiles); }
  __device__ __forceinline__ Tile tile(int index) const { return cursor_.Peek(tile_ + index); }

  __device__ __forceinline__ Step<kStepTiles> step() const {
    Step<kStepTiles> step;
    step.first_head = first_head_;
    step.count = count();
    step.masked = step.count < kStepTiles;
#pragma unroll
    for (int i = 0; i < kStepTiles; ++i) {
      step.tiles[i] = tile(i);
      step.masked |= step.tiles[i].size() < kPageTokens || !unmasked_.Contains(step.tiles[i].positions());
    }
    return step;
  }

  // The tokens that one warp of a group expands.
  __device__ __forceinline__ TokenRun Quarter(uint32_t warp) const {
    constexpr uint32_t kTokens = kStepTiles * kPageTokens / kGroupWarps;
    const int index = warp * kTokens / kPageTokens;
    const int first = warp * kTokens % kPageTokens;
    const Tile own = tile(index);
    return {Head(own), own.slots().begin + first, index < count() ? own.size() - first : 0};
  }

  // Brings the step into the L2 cache.
  __device__ __forceinline__ void Prefetch() const {
    const Tile own = tile(static_cast<int>(Lane()));
    if (static_cast<int>(Lane()) < count()) cuda::Prefetch(params_.pool, Head(own), own);
    __syncwarp();
  }

  // Where the step's head of the tile's page starts.
  __device__ __forceinline__ const std::byte* Head(Tile tile) const {
    const uint32_t index = first_head_ + tile.page() * params_.pool.shape.kv_heads;
    return params_.pool.pages + size_t{params_.pool.layout.head_bytes} * index;
  }

 private:
  const AttendParams& params_;
  PlanCursor cursor_;
  int tile_ = -kStepTiles;
  int first_head_;
  PositionRange unmasked_;
};

}  // namespace shardattn::cuda::hopper
