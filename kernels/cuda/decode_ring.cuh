// Streams a worker's items through shared memory: Q, then K and V of each tile, then the next item's Q.
// Loads run ahead across items, so memory stays busy while an item's results are stored.
#pragma once

#include <bit>

#include "kernels/cuda/decode_config.cuh"

namespace shardattn::cuda {

// Walks one worker's part of the plan. A load waits behind everything that the ring has in flight, for
// microseconds, so items and tiles are asked for long before their turn.
class PlanCursor {
 public:
  __device__ __forceinline__ explicit PlanCursor(const AttendParams& params)
      : params_(params),
        next_item_(params.items[blockIdx.x]),
        next_window_(LoadWindow(next_item_.first_tile)) {
    NextItem();
  }

  __device__ __forceinline__ const WorkItem& item() const { return item_; }

  __device__ __forceinline__ void NextItem() {
    item_ = next_item_;
    if (item_.next != WorkItem::kNone) next_item_ = params_.items[item_.next];
    MoveWindow(0);
  }

  // `index` counts the item's tiles, and rises by one from call to call.
  __device__ __forceinline__ Tile TileAt(unsigned index) {
    if (index > 0 && index % kWarpLanes == 0) MoveWindow(static_cast<int>(index));
    return Peek(index);
  }

  // Any tile of the current window.
  __device__ __forceinline__ Tile Peek(unsigned index) const {
    return std::bit_cast<Tile>(
        __shfl_sync(kAllLanes, window_, static_cast<int>(index)));  // Lanes wrap around.
  }

 private:
  // A window is 32 consecutive tiles, one in each lane.
  __device__ __forceinline__ uint64_t LoadWindow(int first_tile) const {
    const int index = first_tile + static_cast<int>(threadIdx.x % kWarpLanes);
    return index < params_.tile_count ? reinterpret_cast<const uint64_t*>(params_.tiles)[index] : 0;
  }

  __device__ __forceinline__ void MoveWindow(int index) {
    window_ = next_window_;
    const int following = index + kWarpLanes;
    next_window_ = LoadWindow(following < item_.tiles ? item_.first_tile + following : item_.next_first_tile);
  }

  const AttendParams& params_;
  WorkItem item_;
  WorkItem next_item_;
  uint64_t window_;
  uint64_t next_window_;
};

// Every thread of the block makes the same calls in the same order. It lets the next kernel start only when
// its own loads are nearly over: blocks that are placed sooner than that end up unevenly spread.
template <class Config>
class Ring {
 public:
  // Says what each slot holds: an item for a slot of queries, a tile for a slot of keys.
  struct Labels {
    WorkItem items[Config::kSlots];
    uint64_t tiles[Config::kSlots];
  };

  __device__ __forceinline__ Ring(const AttendParams& params, uint32_t slots, Labels& labels)
      : params_(params), slots_(slots), labels_(labels), cursor_(params) {
    StartItem();
    // The previous kernel may still be writing these pages, but the L2 cache is coherent.
#pragma unroll
    for (int index = 0; index < Config::kSlots / 2; ++index) {
      const Tile tile = cursor_.Peek(index);
      if (threadIdx.x == 0 && index < cursor_.item().tiles && tile.size() == kPageTokens) {
        PrefetchToL2(Keys(tile), params.strides.head);
      }
    }
    if (cursor_.item().next == WorkItem::kNone && cursor_.item().tiles < Config::kSlots) AllowNextKernel();
    AwaitPreviousKernel();
#pragma unroll 1
    for (int slot = 0; slot < Config::kSlots - 1; ++slot) Fill(slot);
  }

  // Gives up the slot in use and returns the address of the next, once it is full.
  __device__ __forceinline__ uint32_t Next() {
    AwaitCopies<Config::kSlots - 2>();
    __syncthreads();
    Fill(in_use_);
    in_use_ = in_use_ == Config::kSlots - 1 ? 0 : in_use_ + 1;
    return slots_ + in_use_ * Config::kSlotBytes;
  }

  __device__ __forceinline__ WorkItem item() const { return labels_.items[in_use_]; }
  __device__ __forceinline__ Tile tile() const { return std::bit_cast<Tile>(labels_.tiles[in_use_]); }

 private:
  // A thread copies the same chunk of every kRowStride-th row.
  static constexpr int kRowStride = kDecodeThreads / Config::kChunks;
  static constexpr int kQueries = -1;
  static constexpr int kEnded = -2;

  static __device__ __forceinline__ uint32_t chunk() { return threadIdx.x % Config::kChunks; }
  static __device__ __forceinline__ uint32_t first_row() { return threadIdx.x / Config::kChunks; }

  __device__ __forceinline__ const std::byte* Keys(Tile tile) const {
    return page_zero_ + params_.strides.Offset(0, tile.page(), 0);
  }

  __device__ __forceinline__ void StartItem() {
    const RowBlock& block = cursor_.item().block;
    page_zero_ = params_.pool + params_.strides.Offset(params_.calls[block.call].layer, 0, block.kv_head);
    stage_ = kQueries;
  }

  __device__ __forceinline__ void Fill(int slot) {
    const uint32_t to = slots_ + slot * Config::kSlotBytes;
    if (stage_ == kQueries) {
      if (threadIdx.x == 0) labels_.items[slot] = cursor_.item();
      CopyQueries(to);
    } else if (stage_ != kEnded) {
      if (stage_ & 1) {
        CopyTokens(to, cursor_.Peek(stage_ >> 1), params_.strides.values, params_.shape.value_dim);
      } else {
        const Tile tile = cursor_.TileAt(stage_ >> 1);
        if (threadIdx.x == 0) labels_.tiles[slot] = std::bit_cast<uint64_t>(tile);
        CopyTokens(to, tile, 0, params_.shape.head_dim);
      }
    }
    CommitCopies();
    if (stage_ == kEnded) return;
    if (++stage_ < 2 * cursor_.item().tiles) return;
    stage_ = kEnded;
    if (cursor_.item().next == WorkItem::kNone) return AllowNextKernel();
    cursor_.NextItem();
    StartItem();
  }

  __device__ __forceinline__ void CopyQueries(uint32_t to) const {
    const RowBlock& block = cursor_.item().block;
    const uint32_t dim = params_.shape.head_dim;
    const bool staged = params_.staged_queries != nullptr && cursor_.item().join_row != WorkItem::kNone;
    const std::byte* queries = staged ? params_.staged_queries : params_.calls[block.call].q;
#pragma unroll 1
    for (int row = first_row(); row < Config::kBlockRows; row += kRowStride) {
      const int64_t index = staged ? cursor_.item().join_row + row : block.TensorRow(row, params_.heads);
      CopyAsync(to + Config::ChunkOffset(row, chunk()), queries + index * dim * 2 + chunk() * 16,
                row < block.rows && chunk() * 8 < dim);
    }
  }

  // Slots outside the tile are filled with zeros, so whatever the page holds there is never read.
  __device__ __forceinline__ void CopyTokens(uint32_t to, Tile tile, uint32_t offset, uint32_t dim) const {
    const std::byte* from = Keys(tile) + (offset + first_row() * dim * 2 + chunk() * 16);
    const auto copy = [&](uint32_t row_bytes, auto wanted) {
#pragma unroll
      for (uint32_t row = 0; row < kPageTokens; row += kRowStride) {
        CopyAsync(to + Config::ChunkOffset(first_row() + row % 8, chunk()) + row / 8 * 8 * Config::kRowBytes,
                  from + row * row_bytes, wanted(row));
      }
    };
    // A whole page of unpadded rows needs no tests, and its offsets are constants.
    if (tile.size() == kPageTokens && dim == Config::kDim)
      return copy(Config::kRowBytes, [](uint32_t) { return true; });
    const uint32_t skipped = first_row() - tile.slots().begin;
    const uint32_t size = chunk() * 8 < dim ? tile.size() : 0;
    copy(dim * 2, [&](uint32_t row) { return skipped + row < size; });
  }

  const AttendParams& params_;
  const uint32_t slots_;
  Labels& labels_;
  int in_use_ = Config::kSlots - 1;

  // What is loaded next: stage 2t is the keys of the item's tile t, and stage 2t + 1 its values.
  PlanCursor cursor_;
  int stage_;
  const std::byte* page_zero_;  // The keys of the item's layer and head in page 0.
};

}  // namespace shardattn::cuda
