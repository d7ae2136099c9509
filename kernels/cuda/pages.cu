// Moves tokens into and out of pages, where a plane's codes are [slot][dim].
#include <algorithm>

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/formats.h"

namespace shardattn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpLanes;

// The tiles travel as kernel arguments, which spares a copy to the GPU.
constexpr size_t kTilesPerLaunch = 64;

// Every grid is (part of the tile, plane, tile).
struct TransferParams {
  PoolView pool;
  RowLayouts layouts;
  TileRows tiles[kTilesPerLaunch];
};

// A row of one tile's tensor, and its place in the pool.
struct Place {
  __device__ Place(const TransferParams& params, int row) {
    const TileRows& rows = params.tiles[blockIdx.z];
    const int token = row / params.pool.shape.kv_heads;
    exists = token < rows.tile.size();
    kv_head = row % params.pool.shape.kv_heads;
    slot = rows.tile.slots().begin + token;
    head = params.pool.Head(rows.layer, rows.tile.page(), kv_head);
    outside = rows.planes[blockIdx.y] + size_t{params.layouts[blockIdx.y].stride} * row;
  }

  bool exists;
  int kv_head;
  int slot;
  std::byte* head;
  std::byte* outside;
};

// For rows that are 16-bit on both sides. A thread moves 16 bytes.
template <bool kToPool>
__global__ void __launch_bounds__(kThreads) CopyRows(const __grid_constant__ TransferParams params) {
  const Plane& plane = params.pool.layout.planes[blockIdx.y];
  const int row_chunks = plane.dim / 8;
  const int chunk = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const Place place(params, chunk / row_chunks);
  AllowNextKernel();
  AwaitPreviousKernel();
  if (!place.exists) return;
  uint4& stored =
      reinterpret_cast<uint4*>(place.head + plane.codes)[place.slot * row_chunks + chunk % row_chunks];
  uint4& outside = reinterpret_cast<uint4*>(place.outside)[chunk % row_chunks];
  const uint4 words = kToPool ? outside : stored;
  (kToPool ? stored : outside) = words;
  if (kToPool && !(LargestPower(plane.dtype).Add(words).value() < kHugeStored)) *params.pool.holds_huge = 1;
}

struct WarpTeam {
  static constexpr int kSize = kWarpLanes;
  static __device__ int rank() { return static_cast<int>(Lane()); }
  static __device__ uint32_t Max(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }
};

template <class Word>
__device__ void CopyWords(std::byte* to, const std::byte* from, uint32_t size) {
#pragma unroll 4
  for (uint32_t i = Lane(); i < size / sizeof(Word); i += kWarpLanes)
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
}

__device__ void WarpCopy(std::byte* to, const std::byte* from, uint32_t size) {
  __syncwarp();
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | size) % sizeof(uint4) == 0) {
    CopyWords<uint4>(to, from, size);
  } else {
    CopyWords<uint16_t>(to, from, size);
  }
  __syncwarp();
}

// A warp converts a row. The tensor is usually across PCIe, so its row makes that trip whole and once.
template <bool kToPool>
__global__ void __launch_bounds__(kThreads, 4) ConvertRows(const __grid_constant__ TransferParams params) {
  __shared__ uint4 buffers[kWarps][RowBytes(DType::kFloat16, kMaxLatentDim) / sizeof(uint4)];
  auto* buffer = reinterpret_cast<std::byte*>(buffers[Warp()]);
  const Plane& plane = params.pool.layout.planes[blockIdx.y];
  const RowLayout& layout = params.layouts[blockIdx.y];
  const Place place(params, static_cast<int>(blockIdx.x * kWarps + Warp()));
  AllowNextKernel();
  AwaitPreviousKernel();
  if (!place.exists) return;

  const float* scale = layout.scales != nullptr ? layout.scales + place.kv_head : nullptr;
  const CodedRow stored = CodedRow::InPage(plane, place.head, place.slot, PageStyle::kUnsigned);
  const CodedRow outside = CodedRow::InTensor(layout.dtype, plane.dim, buffer, scale);
  if constexpr (kToPool) {
    WarpCopy(buffer, place.outside, RowBytes(layout.dtype, plane.dim));
    const int clamped = __reduce_add_sync(kAllLanes, ConvertRow<WarpTeam>(outside, stored, scale));
    if (IsHalf(plane.dtype)) *params.pool.holds_huge = 1;  // It may. Such caches are too rare to look.
    if (clamped > 0 && Lane() == 0) atomicAdd(params.pool.clamped_values, clamped);
  } else {
    ConvertRow<WarpTeam>(stored, outside, nullptr);
    WarpCopy(place.outside, buffer, RowBytes(layout.dtype, plane.dim));
  }
}

template <bool kToPool>
cudaError_t Transfer(Queue queue, const PoolView& pool, const RowLayouts& layouts,
                     std::span<const TileRows> tiles) {
  const auto& [keys, values] = pool.layout.planes;
  const bool plain =
      std::ranges::all_of(std::array{keys.dtype, values.dtype, layouts[0].dtype, layouts[1].dtype}, IsHalf);
  const int token_threads = pool.shape.kv_heads * (plain ? std::max(keys.dim, values.dim) / 8 : kWarpLanes);
  TransferParams params{pool, layouts, {}};
  while (!tiles.empty()) {
    const auto some = tiles.first(std::min(tiles.size(), kTilesPerLaunch));
    tiles = tiles.subspan(some.size());
    std::ranges::copy(some, params.tiles);
    int tokens = 0;
    for (const TileRows& rows : some) tokens = std::max(tokens, rows.tile.size());
    const dim3 grid(CeilDiv(tokens * token_threads, kThreads), 2, some.size());
    const cudaError_t error =
        Launch(queue, plain ? CopyRows<kToPool> : ConvertRows<kToPool>, grid, kThreads, 0, params);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t LaunchAppend(Queue queue, const PoolView& pool, const RowLayouts& layouts,
                         std::span<const TileRows> writes) {
  return Transfer<true>(queue, pool, layouts, writes);
}

cudaError_t LaunchRead(Queue queue, const PoolView& pool, const RowLayouts& layouts,
                       std::span<const TileRows> reads) {
  return Transfer<false>(queue, pool, layouts, reads);
}

}  // namespace shardattn::cuda
