// merge_attn_states for the splits inside one launch, whose parts are in L2. Time goes to waiting. So a few
// rows with many parts each get several warps that load eight at once, and many rows with few parts get one
// warp each, with few registers. Both ways give a row the same bits.
#include <algorithm>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/rows.cuh"

namespace shardattn::cuda {
namespace {

constexpr int kFewParts = 4;
constexpr int kManyParts = 8;
constexpr int kMaxWarps = 8;
constexpr size_t kFewRows = 1024;  // Up to here, a block for each row spreads them better.

template <int kWidth, int kPartsAtOnce>
__global__ void __launch_bounds__(kMaxWarps* kWarpLanes)
    JoinSplits(const __grid_constant__ AttendParams params) {
  constexpr bool kRowPerWarp = kPartsAtOnce == kFewParts;
  const Join join = params.joins[blockIdx.x];
  AllowNextKernel();
  AwaitPreviousKernel();
  const int row = static_cast<int>(kRowPerWarp ? blockIdx.y * kMaxWarps + Warp() : blockIdx.y);
  if (row >= join.block.rows) return;
  const int dim = params.pool.shape.value_dim;
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
  const int warp = kRowPerWarp ? 0 : static_cast<int>(Warp());
  const int warps = kRowPerWarp ? 1 : static_cast<int>(blockDim.x / kWarpLanes);

  const CallIo& call = params.calls[join.block.call];
  const float sink = call.TermsOf(join.block.Head(row, params.heads)).sink;

  State<kWidth> state{};
  for (int first = warp * kPartsAtOnce; first < join.parts; first += warps * kPartsAtOnce) {
    State<kWidth> parts[kPartsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      if (first + i >= join.parts) continue;
      const int from = join.scratch_row + (first + i) * join.block.rows + row;
      parts[i] = LoadState<kWidth>(params.scratch.masses[from],
                                   params.scratch.values + (from * dim + lane * kWidth), lane * kWidth < dim);
    }
    state.Add(parts);
  }

  if (warps > 1) {
    __shared__ float values[kMaxWarps][kWidth + 2][kWarpLanes];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[warp][i][lane] = state.values[i];
    values[warp][kWidth][lane] = state.mass.max;
    values[warp][kWidth + 1][lane] = state.mass.sum;
    __syncthreads();
    if (warp > 0) return;
    State<kWidth> others[kMaxWarps - 1] = {};
#pragma unroll
    for (int other = 1; other < kMaxWarps; ++other) {
      if (other >= warps) continue;
      others[other - 1].mass = {values[other][kWidth][lane], values[other][kWidth + 1][lane]};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) others[other - 1].values[i] = values[other][i][lane];
    }
    state.Add(others);
  }
  FinishRow(state, sink, call, join.block.TensorRow(row, params.heads), dim);
}

template <int kPartsAtOnce>
auto* KernelFor(int dim) {
  const int width = LaneChannels(dim);
  return width == 4 ? JoinSplits<4, kPartsAtOnce>
                    : (width == 8 ? JoinSplits<8, kPartsAtOnce> : JoinSplits<16, kPartsAtOnce>);
}

}  // namespace

cudaError_t LaunchJoin(Queue queue, const AttendParams& params, std::span<const Join> joins) {
  int rows = 0;
  int parts = 0;
  for (const Join& join : joins) {
    rows = std::max<int>(rows, join.block.rows);
    parts = std::max(parts, join.parts);
  }
  const int dim = params.pool.shape.value_dim;
  if (parts <= kFewParts && joins.size() * rows > kFewRows) {
    return Launch(queue, KernelFor<kFewParts>(dim), dim3(joins.size(), CeilDiv(rows, kMaxWarps)),
                  std::min(rows, kMaxWarps) * kWarpLanes, 0, params);
  }
  const int warps = std::min(CeilDiv(parts, kManyParts), kMaxWarps);
  return Launch(queue, KernelFor<kManyParts>(dim), dim3(joins.size(), rows), warps * kWarpLanes, 0, params);
}

}  // namespace shardattn::cuda
