// Copies the queries of split blocks from host memory to the GPU, once. Otherwise every part of a block would
// fetch the same few lines over PCIe, where such reads queue up behind each other.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/ptx.cuh"

namespace shardattn::cuda {
namespace {

constexpr int kThreads = 256;

// One thread block for each join.
__global__ void __launch_bounds__(kThreads) StageQueries(const __grid_constant__ AttendParams params) {
  const Join join = params.joins[blockIdx.x];
  AllowNextKernel();
  AwaitPreviousKernel();
  const int row_chunks = params.shape.head_dim / 8;
  const auto* from = reinterpret_cast<const uint4*>(params.calls[join.block.call].q);
  uint4* to = reinterpret_cast<uint4*>(params.staged_queries) + join.scratch_row * row_chunks;
  for (int chunk = static_cast<int>(threadIdx.x); chunk < join.block.rows * row_chunks; chunk += kThreads) {
    to[chunk] =
        from[join.block.TensorRow(chunk / row_chunks, params.heads) * row_chunks + chunk % row_chunks];
  }
}

}  // namespace

cudaError_t LaunchStageQueries(Queue queue, const AttendParams& params, std::span<const Join> joins) {
  return Launch(queue, StageQueries, joins.size(), kThreads, 0, params);
}

}  // namespace shardattn::cuda
