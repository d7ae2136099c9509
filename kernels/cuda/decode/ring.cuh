// Streams a worker's items through shared memory: the queries, then the panels of each step, then the next
// item's queries. Loads run ahead across items, so memory stays busy while an item's results are stored.
#pragma once

#include "kernels/cuda/decode/config.cuh"
#include "kernels/cuda/plan_cursor.cuh"

namespace shardattn::cuda::decode {

// Every thread of the block makes the same calls in the same order. It lets the next kernel start only when
// its own loads are nearly over: blocks that are placed sooner than that end up unevenly spread.
template <class Config>
class Ring {
 public:
  __device__ __forceinline__ Ring(const AttendParams& params, typename Config::Shared& shared)
      : params_(params), shared_(shared), cursor_(params) {
    StartItem();
    if (Uniform(Warp()) == 0)
      cursor_.PrefetchFirst(std::max(1, Config::kSlots / kStepPanels) * Config::kStepTiles);
    if (cursor_.last() && cursor_.tiles() < Config::kSlots * Config::kStepTiles) AllowNextKernel();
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
    return slot();
  }

  // Which of a step's tiles the warp works on.
  __device__ __forceinline__ int step_tile() const { return step_tile_; }
  __device__ __forceinline__ uint32_t slot() const { return SharedAddress(shared_.slots[in_use_]); }
  __device__ __forceinline__ const WorkItem& item() const { return shared_.items[in_use_]; }
  __device__ __forceinline__ Tile tile() const { return shared_.tiles[in_use_][step_tile_]; }

 private:
  static constexpr int kStepPanels = Config::kKeyPanels + Config::kValuePanels;
  static constexpr int kEnded = kStepPanels;

  // Each tile of a step is copied by the warps that will read it.
  static constexpr uint32_t kTileThreads = kThreads / Config::kStepTiles;

  __device__ __forceinline__ const std::byte* Head(Tile tile) const {
    return page_zero_ + params_.pool.layout.Offset(0, tile.page(), 0);
  }

  __device__ __forceinline__ void StartItem() {
    page_zero_ = cursor_.PageZero();
    tile_ = 0;
    panel_ = -Config::kQuerySlots;
  }

  __device__ __forceinline__ void Fill(int slot) {
    if (panel_ < 0) {
      CopyQueries(slot);
    } else if (panel_ != kEnded) {
      CopyPanel(slot);
    }
    CommitCopies();
    if (panel_ == kEnded) return;
    if (++panel_ == kStepPanels) {
      panel_ = 0;
      tile_ += Config::kStepTiles;
    }
    if (panel_ != 0 || tile_ < cursor_.tiles()) return;
    panel_ = kEnded;
    if (cursor_.last()) return AllowNextKernel();
    cursor_.NextItem();
    StartItem();
  }

  // A row's place has its elements, and at the end its head's terms.
  __device__ __forceinline__ void CopyQueries(int slot) const {
    if (SeldomThread() < kWarpLanes) cursor_.StoreItem(shared_.items[slot]);
    const WorkItem item = cursor_.item();
    const HeadTerms* terms = params_.calls[item.block.call].heads;
    const int first_row = (panel_ + Config::kQuerySlots) * Config::kSlotQueries;
    const int rows = min(item.block.rows - first_row, Config::kSlotQueries);
    constexpr int kRowThreads = 16;
    const uint32_t thread = SeldomThread();
#pragma unroll 1
    for (int row = thread / kRowThreads; row < rows; row += kThreads / kRowThreads) {
      const uint32_t to = SharedAddress(shared_.slots[slot]) + row * Config::kQueryBytes;
      const std::byte* from = params_.Query(item, first_row + row);
#pragma unroll 1
      for (int channel = thread % kRowThreads * 8; channel < params_.pool.shape.head_dim;
           channel += kRowThreads * 8) {
        if (params_.float8_queries) {
          CopyHalfChunkAsync(to + channel, from + channel, true);
        } else {
          CopyAsync(to + 2 * channel, from + 2 * channel, true);
        }
      }
      if (terms != nullptr && thread % kRowThreads == 0)
        CopyAsync(to + Config::kKeyDim * 2, terms + item.block.Head(first_row + row, params_.heads), true);
    }
  }

  __device__ __forceinline__ void CopyPanel(int slot) {
    if (panel_ == 0) cursor_.Reach(tile_);
    const int index = tile_ + step_tile_;
    if (Config::kStepTiles > 1 && index >= cursor_.tiles()) return;
    const Tile tile = cursor_.Peek(index);
    if (threadIdx.x % kTileThreads == 0) shared_.tiles[slot][step_tile_] = tile;
    const Panel panel = Config::PanelAt(panel_);
    const Plane& plane = params_.pool.layout.planes[panel.plane];
    const uint32_t to = SharedAddress(shared_.slots[slot]) + step_tile_ * Config::kTileBytes;
    Config::Types::Choose(plane.dtype, [&](auto dtype) {
      CopyCodes<dtype>(to, tile, plane, panel.channel);
      if constexpr (!IsHalf(dtype)) CopyScales<dtype>(to, tile, plane, panel.channel);
    });
  }

  // Slots outside the tile are filled with zeros, so whatever the page holds there is never read.
  template <DType kDType>
  __device__ __forceinline__ void CopyCodes(uint32_t to, Tile tile, const Plane& plane,
                                            uint32_t channel) const {
    // A thread copies the same chunk of every kRowStride-th row.
    constexpr uint32_t kRowBytes = CodeBytes(kDType, Config::kPanelDim);
    constexpr uint32_t kRowStride = kTileThreads / (kRowBytes / 16);
    static_assert(kRowStride % 8 == 0);
    const uint32_t chunk = threadIdx.x % (kRowBytes / 16);
    const uint32_t first_row = threadIdx.x % kTileThreads / (kRowBytes / 16);
    const uint32_t offset = channel * ElementBits(kDType) / 8 + chunk * 16;
    const std::byte* from = Head(tile) + (plane.codes + first_row * plane.row_bytes + offset);
    to += Config::template ChunkOffset<kDType>(first_row, chunk);
    // A whole page of unpadded rows needs no tests, and its offsets are constants.
    if (tile.size() == kPageTokens && plane.dim == Config::kValueDim) {
#pragma unroll
      for (uint32_t row = 0; row < kPageTokens; row += kRowStride)
        CopyAsync(to + row * kRowBytes, from + row * kRowBytes * Config::kValuePanels, true);
      return;
    }
    const uint32_t skipped = first_row - tile.slots().begin;
    const uint32_t size = offset < plane.row_bytes ? tile.size() : 0;
#pragma unroll 2
    for (uint32_t row = 0; row < kPageTokens; row += kRowStride)
      CopyAsync(to + row * kRowBytes, from + row * plane.row_bytes, skipped + row < size);
  }

  // Those of slots outside the tile come too, and hold anything.
  template <DType kDType>
  __device__ __forceinline__ void CopyScales(uint32_t to, Tile tile, const Plane& plane,
                                             uint32_t channel) const {
    constexpr uint32_t kBytes =
        kPageTokens * RowBytes(kDType, Config::kPanelDim) - Config::template kScalesOffset<kDType>;
    const uint32_t own = threadIdx.x % kTileThreads * 16;
    const uint32_t offset =
        plane.scales + (IsBlocks(kDType) ? channel / kBlockValues * kPageTokens * 2 : 0) + own;
    if (own < kBytes)
      CopyAsync(to + Config::template kScalesOffset<kDType> + own, Head(tile) + offset, offset < plane.end);
  }

  const AttendParams& params_;
  typename Config::Shared& shared_;
  const int step_tile_ = Config::kStepTiles > 1 ? Uniform(Config::StepTile()) : 0;
  int in_use_ = Config::kSlots - 1;

  // What is loaded next: a panel of the step that starts at `tile_` or, below 0, a slot of queries.
  PlanCursor cursor_;
  int tile_;
  int panel_;
  const std::byte* page_zero_;
};

}  // namespace shardattn::cuda::decode
