// Paged attention on mma.sync, for every format and GPU. docs/kernels.md has its roofline and schedule.
#pragma once

#include "kernels/cuda/decode/queries.cuh"
#include "kernels/cuda/decode/ring.cuh"
#include "kernels/cuda/decode/warp.cuh"
#include "kernels/cuda/rows.cuh"

namespace shardattn::cuda::decode {

// Joins the states that the warps exported, and stores them, finished or as a split's part. A lone warp waits
// on each of its instructions, so all the exported rows go at once, each on a few lanes.
template <class Config>
__device__ __forceinline__ void StoreRows(const AttendParams& params, const typename Config::Shared& shared,
                                          const float* exchange, int first_row) {
  constexpr int kPlaces = Config::kRowWarps * Config::kExchangeRows;
  constexpr int kLanes = kThreads / kPlaces;
  constexpr int kWidth = Config::kValueDim / kLanes;
  const WorkItem& item = shared.current.item;
  const uint32_t thread = SeldomThread();
  const uint32_t place = thread / kLanes;
  const int row =
      first_row + place / Config::kExchangeRows * Config::kOctets * 8 + place % Config::kExchangeRows;
  if (row >= item.block.rows) return;
  const int dim = params.pool.shape.value_dim;
  const RowShare<kWidth, kLanes> share(thread, dim);
  State<kWidth> state{};
  share.template Add<Config::kTokenWarps>(state, Config::kTokenWarps, [&](int part) {
    const int from = part * kPlaces + place;
    return Part{shared.masses[from], exchange + from * Config::kExchangeStride};
  });
  if (item.scratch_row == WorkItem::kNone) {
    share.Finish(state, shared.current.sinks[row],
                 {params.calls[item.block.call], item.block.TensorRow(row, params.heads), dim});
  } else {
    const int index = item.scratch_row + row;
    share.StorePart(state, params.scratch.masses[index], params.scratch.values + index * dim);
  }
}

template <class Config>
__device__ __forceinline__ void StoreItem(const AttendParams& params, typename Config::Shared& shared,
                                          const WarpAttention<Config>& attention, uint32_t slot) {
  constexpr int kRows = Config::kExchangeRows;
  float* exchange = &SharedAt<float>(slot);
  __syncthreads();
  const int rows = Uniform(shared.current.item.block.rows);
  // One copy of this code serves every octet: a short item waits for its instructions to be fetched.
#pragma unroll 1
  for (int first = 0; first < min(rows, Config::kOctets * 8); first += kRows) {
    if (first > 0) __syncthreads();
#pragma unroll
    for (int octet = 0; octet < Config::kOctets; ++octet) {
      // After a test for equality the compiler would index the registers by `first`, and so spill them.
      const uint32_t in_octet = first - octet * 8;
      if (in_octet < 8) attention.Export(octet, in_octet, exchange, shared.masses);
    }
    __syncthreads();
    StoreRows<Config>(params, shared, exchange, first);
  }
}

// Takes the item's slots of queries from the ring, and returns its number of tiles.
template <class Config>
__device__ __forceinline__ int StartItem(const AttendParams& params, typename Config::Current& current,
                                         Ring<Config>& ring) {
  WorkItem item;
#pragma unroll 1
  for (int first = 0; first < Config::kBlockRows; first += Config::kSlotQueries) {
    const uint32_t slot = ring.Next();
    item = ring.item();
    if (threadIdx.x == kThreads - 1) {
      current.item = item;
      current.unmasked = params.mask.VisibleToAll(item.block.Queries(params.heads), item.custom);
      current.modified = params.calls[item.block.call].ModifiesScores();
    }
    PrepareQueries<Config>(params, params.calls[item.block.call], slot, first,
                           min(item.block.rows - first, Config::kSlotQueries), current);
  }
  return Uniform(item.tiles);
}

template <class Config>
__global__ void __launch_bounds__(kThreads, Config::kMinBlocks)
    Attend(const __grid_constant__ AttendParams params) {
  auto& shared = DynamicShared<typename Config::Shared>();
  const auto type_of = [&](int panel) {
    return params.pool.layout.planes[Config::PanelAt(panel).plane].dtype;
  };
  Ring<Config> ring(params, shared);
  while (true) {
    const int tiles = StartItem(params, shared.current, ring);
    WarpAttention<Config> attention(params, shared);
#pragma unroll 1
    for (int tiles_left = tiles; tiles_left > 0; tiles_left -= Config::kStepTiles) {
      const bool has_tile = ring.step_tile() < tiles_left;
      Tile tile;
      attention.Clear();
#pragma unroll
      for (int panel = 0; panel < Config::kKeyPanels; ++panel) {
        const uint32_t slot = ring.Next();
        if (!has_tile) continue;
        if (panel == 0) tile = ring.tile();
        Config::Types::Choose(type_of(panel),
                              [&](auto dtype) { attention.template Score<dtype>(panel, slot); });
      }
#pragma unroll
      for (int panel = 0; panel < Config::kValuePanels; ++panel) {
        const uint32_t slot = ring.Next();
        if (!has_tile) continue;
        if (panel == 0) attention.Weigh(tile, slot);
        Config::Types::Choose(params.pool.shape.value_dtype,
                              [&](auto dtype) { attention.template Accumulate<dtype>(panel, tile, slot); });
      }
    }
    StoreItem(params, shared, attention, ring.slot());
    if (Uniform(shared.current.item.next) == WorkItem::kNone) return;
  }
}

template <class Types, int kDim, int kRowWarps, int kOctets>
AttendKernel Describe() {
  using Variant = Config<Types, kDim, kRowWarps, kOctets>;
  return {.function = Attend<Variant>,
          .threads = kThreads,
          .shared_bytes = sizeof(typename Variant::Shared),
          .block_rows = Variant::kBlockRows,
          .step_tiles = Variant::kStepTiles};
}

// Calls list(std::integral_constant) with the padded head size of a cache that is not latent.
template <class List>
AttendKernels ForHeadSize(const PoolShape& shape, List list) {
  const int dim = std::max(shape.head_dim, shape.value_dim);
  if (dim <= 64) return list(std::integral_constant<int, 64>());
  if (dim <= 128) return list(std::integral_constant<int, 128>());
  return list(std::integral_constant<int, 256>());
}

// Each warp that reads a token converts it again, so one takes as many rows as it has registers for.
template <class Planes>
AttendKernels FewRowsOfCodes(const PoolShape& shape) {
  return ForHeadSize(shape, [](auto dim) {
    AttendKernels kernels{Describe<Planes, dim, 1, 1>()};
    if constexpr (dim <= 128)
      kernels.insert(kernels.end(), {Describe<Planes, dim, 1, 2>(), Describe<Planes, dim, 1, 3>()});
    return kernels;
  });
}

}  // namespace shardattn::cuda::decode
