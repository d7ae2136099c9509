// Walks one worker's part of the plan. A load waits behind everything that a kernel has in flight, for
// microseconds, so items and tiles are asked for long before their turn. A whole warp makes each call.
#pragma once

#include <bit>
#include <cstddef>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/ptx.cuh"

namespace shardattn::cuda {

// Brings one head of a tile's page into the L2 cache, unless much of that would be of no use.
__device__ __forceinline__ void Prefetch(const PoolView& pool, const std::byte* head, Tile tile) {
  if (tile.size() > kPageTokens / 2) PrefetchToL2(head, pool.layout.head_bytes);
}

// The items alone. Lane i keeps word i of each, so that an item takes one register.
class ItemCursor {
 public:
  __device__ __forceinline__ explicit ItemCursor(const AttendParams& params)
      : params_(params), next_word_(LoadWord(static_cast<int>(blockIdx.x))) {
    NextItem();
  }

  __device__ __forceinline__ int tiles() const { return tiles_; }
  __device__ __forceinline__ bool last() const { return Field(offsetof(WorkItem, next)) == WorkItem::kNone; }

  __device__ __forceinline__ WorkItem item() const { return Gather(word_); }
  __device__ __forceinline__ WorkItem next_item() const { return Gather(next_word_); }

  __device__ __forceinline__ int Field(size_t offset) const {
    return __shfl_sync(kAllLanes, word_, static_cast<int>(offset / sizeof(int)));
  }

  __device__ __forceinline__ void StoreItem(WorkItem& to) const {
    const uint32_t lane = SeldomThread() % kWarpLanes;
    if (lane < kWords) reinterpret_cast<int*>(&to)[lane] = word_;
  }

  __device__ __forceinline__ void NextItem() {
    // A plain move could end up after the load, and would then wait for it. The load depends on this shuffle.
    word_ = __shfl_sync(kAllLanes, next_word_, static_cast<int>(SeldomThread()));
    tiles_ = Field(offsetof(WorkItem, tiles));
    next_word_ = LoadWord(max(Field(offsetof(WorkItem, next)), 0));
  }

 protected:
  const AttendParams& params_;

 private:
  static constexpr uint32_t kWords = sizeof(WorkItem) / sizeof(int);

  static __device__ __forceinline__ WorkItem Gather(int word) {
    int words[kWords];
#pragma unroll
    for (uint32_t i = 0; i < kWords; ++i) words[i] = __shfl_sync(kAllLanes, word, static_cast<int>(i));
    WorkItem item;
    memcpy(&item, words, sizeof item);
    return item;
  }

  __device__ __forceinline__ int LoadWord(int item) const {
    return reinterpret_cast<const int*>(params_.items + item)[min(SeldomThread() % kWarpLanes, kWords - 1)];
  }

  int next_word_;
  int word_;
  int tiles_;
};

// The items with their tiles. A window is 32 consecutive tiles, one in each lane.
class PlanCursor : public ItemCursor {
 public:
  __device__ __forceinline__ explicit PlanCursor(const AttendParams& params)
      : ItemCursor(params), next_window_(LoadWindow(Field(offsetof(WorkItem, first_tile)))) {
    MoveWindow(0);
  }

  __device__ __forceinline__ void NextItem() {
    ItemCursor::NextItem();
    MoveWindow(0);
  }

  // Call it as the item's tile `index` comes up, for every multiple of a step that divides 32.
  __device__ __forceinline__ void Reach(unsigned index) {
    if (index > 0 && index % kWarpLanes == 0) MoveWindow(static_cast<int>(index));
  }

  // A tile of the current window.
  __device__ __forceinline__ Tile Peek(unsigned index) const {
    return std::bit_cast<Tile>(
        __shfl_sync(kAllLanes, window_, static_cast<int>(index)));  // Lanes wrap around.
  }

  // Where the item's layer and head start in page 0.
  __device__ __forceinline__ const std::byte* PageZero() const {
    return params_.pool.Head(params_.calls[Field(offsetof(RowBlock, call))].layer, 0,
                             Field(offsetof(RowBlock, kv_head)));
  }

  // Brings the first `count` tiles of the worker's first item into the L2 cache. The previous kernel may
  // still be writing them, but that cache is coherent.
  __device__ __forceinline__ void PrefetchFirst(int count) const {
    const std::byte* page_zero = PageZero();
    const Tile tile = std::bit_cast<Tile>(window_);
    if (static_cast<int>(Lane()) < min(count, tiles()))
      Prefetch(params_.pool, page_zero + params_.pool.layout.Offset(0, tile.page(), 0), tile);
  }

 private:
  static_assert(offsetof(WorkItem, block) == 0);

  __device__ __forceinline__ uint64_t LoadWindow(int first_tile) const {
    const int index = min(first_tile + static_cast<int>(Lane()), params_.last_tile);
    return reinterpret_cast<const uint64_t*>(params_.tiles)[index];
  }

  __device__ __forceinline__ void MoveWindow(int index) {
    // As in NextItem(). No position is negative, so the last term is 0 and only makes the load wait its turn.
    window_ = __shfl_sync(kAllLanes, next_window_, static_cast<int>(Lane()));
    const int following = index + kWarpLanes;
    const int first[] = {Field(offsetof(WorkItem, first_tile)) + following,
                         Field(offsetof(WorkItem, next_first_tile))};
    next_window_ = LoadWindow((following < tiles() ? first[0] : first[1]) +
                              static_cast<int>((window_ & window_ << 32) >> 63));
  }

  uint64_t next_window_;
  uint64_t window_;
};

}  // namespace shardattn::cuda
