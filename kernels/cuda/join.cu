// merge_attn_states for the splits inside one launch, whose parts are in L2. Time goes to waiting, so a warp
// loads up to eight parts at once, and a row with more gets several warps. Every variant gives a row the same
// bits.
#include <algorithm>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/rows.cuh"

namespace shardattn::cuda {
namespace {

constexpr int kFewParts = 4;
constexpr int kManyParts = 8;
constexpr int kRowsAtOnce = 8;     // Of a block, with few parts.
constexpr size_t kFewRows = 1024;  // Up to here, a block for each row spreads them better.

// Measured on an H100: if the join splits L1 and shared memory as the attention kernels do, plans of this
// many steps end a microsecond sooner, and shorter ones up to that much later.
constexpr int kLongPlan = 6;

// Joins the states of a block's warps in its first. Returns whether this is that.
template <int kWidth, int kMaxWarps>
__device__ __forceinline__ bool JoinWarps(const RowShare<kWidth>& share, State<kWidth>& state, int warps) {
  __shared__ alignas(16) float rows[kMaxWarps][kWidth * kWarpLanes];
  __shared__ alignas(Mass) std::byte storage[kMaxWarps * sizeof(Mass)];  // It may not have initializers.
  auto* masses = reinterpret_cast<Mass*>(storage);
  share.StorePart(state, masses[Warp()], rows[Warp()]);
  __syncthreads();
  if (Warp() > 0) return false;
  share.template Add<kMaxWarps - 1>(state, warps - 1,
                                    [&](int i) { return Part{masses[i + 1], rows[i + 1]}; });
  return true;
}

// With one warp for each row, a block may have several rows.
template <int kWidth, int kPartsAtOnce, int kMaxRowWarps>
__global__ void __launch_bounds__(std::max(kMaxRowWarps, kRowsAtOnce) * kWarpLanes)
    JoinSplits(const __grid_constant__ AttendParams params) {
  const Join join = params.joins[blockIdx.x];
  AllowNextKernel();
  const uint32_t block_warps = blockDim.x / kWarpLanes;
  const int warps = kMaxRowWarps == 1 ? 1 : block_warps;
  const int warp = kMaxRowWarps == 1 ? 0 : Warp();
  const int row = kMaxRowWarps == 1 ? blockIdx.y * block_warps + Warp() : blockIdx.y;
  const int dim = params.pool.shape.value_dim;
  const CallIo& call = params.calls[join.block.call];
  const RowShare<kWidth> share(threadIdx.x, dim);
  const OutputRow to(call, join.block.TensorRow(row, params.heads), dim);
  ComputeNow(to.o, to.lse, call.heads, params.scratch.values, params.scratch.masses);
  AwaitPreviousKernel();
  if (row >= join.block.rows) return;
  const float sink = call.TermsOf(join.block.Head(row, params.heads)).sink;

  State<kWidth> state{};
#pragma unroll 1
  for (int first = warp * kPartsAtOnce; first < join.parts; first += warps * kPartsAtOnce) {
    share.template Add<kPartsAtOnce>(state, join.parts - first, [&](int i) {
      const uint32_t from = join.scratch_row + (first + i) * join.block.rows + row;
      return Part{params.scratch.masses[from], params.scratch.values + from * dim};
    });
  }
  if constexpr (kMaxRowWarps > 1) {
    if (!JoinWarps<kWidth, kMaxRowWarps>(share, state, warps)) return;
  }
  share.Finish(state, sink, to);
}

struct JoinKernel {
  void (*function)(AttendParams);
  int row_warps;
};

template <int kWidth>
JoinKernel KernelFor(int parts) {
  // The first warp takes time for each other that there could be. Wide rows leave registers for eight.
  constexpr int kMostWarps = kWidth == 4 ? 16 : 8;
  const int warps = std::min(CeilDiv(parts, kManyParts), kMostWarps);
  if (parts <= kFewParts) return {JoinSplits<kWidth, kFewParts, 1>, 1};
  if (warps == 1) return {JoinSplits<kWidth, kManyParts, 1>, 1};
  if (warps <= 4) return {JoinSplits<kWidth, kManyParts, 4>, warps};
  return {warps <= 8 ? JoinSplits<kWidth, kManyParts, 8> : JoinSplits<kWidth, kManyParts, kMostWarps>, warps};
}

}  // namespace

cudaError_t LaunchJoin(Queue queue, const AttendParams& params, std::span<const Join> joins,
                       int64_t longest) {
  int rows = 0;
  int parts = 0;
  for (const Join& join : joins) {
    rows = std::max<int>(rows, join.block.rows);
    parts = std::max(parts, join.parts);
  }
  const int width = LaneChannels(params.pool.shape.value_dim);
  const auto [kernel, row_warps] =
      (width == 4 ? KernelFor<4> : (width == 8 ? KernelFor<8> : KernelFor<16>))(parts);
  const int at_once = row_warps == 1 && joins.size() * rows > kFewRows ? std::min(rows, kRowsAtOnce) : 1;
  return Launch(queue, kernel, dim3(joins.size(), CeilDiv(rows, at_once)), at_once * row_warps * kWarpLanes,
                0, params,
                /*most_shared=*/longest >= kLongPlan);
}

}  // namespace shardattn::cuda
