// Writes new tokens into pages, where each head's keys, and then its values, are [slot][dim].
#include <algorithm>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/ptx.cuh"

namespace shardattn::cuda {
namespace {

constexpr int kThreads = 256;

// The writes travel as kernel arguments, which spares a copy to the GPU.
constexpr size_t kWritesPerLaunch = 64;

struct AppendParams {
  std::byte* pool;
  PoolShape shape;
  PoolStrides strides;
  TileWrite writes[kWritesPerLaunch];
};

// A thread moves 16 bytes. The grid is (chunks of the input, K or V, write).
__global__ void __launch_bounds__(kThreads) Append(const __grid_constant__ AppendParams params) {
  const PoolShape& shape = params.shape;
  const TileWrite& write = params.writes[blockIdx.z];
  const bool values = blockIdx.y == 1;
  const int row_chunks = (values ? shape.value_dim : shape.head_dim) / 8;
  const int chunk = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const int row = chunk / row_chunks;
  const int token = row / shape.kv_heads;
  AllowNextKernel();
  AwaitPreviousKernel();
  if (token >= write.tile.size()) return;

  std::byte* head = params.pool + params.strides.Offset(write.layer, write.tile.page(), row % shape.kv_heads);
  auto* to = reinterpret_cast<uint4*>(values ? head + params.strides.values : head);
  const auto* from = reinterpret_cast<const uint4*>(values ? write.v : write.k);
  to[(write.tile.slots().begin + token) * row_chunks + chunk % row_chunks] = from[chunk];
}

}  // namespace

cudaError_t LaunchAppend(Queue queue, std::byte* pool, const PoolShape& shape,
                         std::span<const TileWrite> writes) {
  AppendParams params{pool, shape, shape.strides(), {}};
  const int token_chunks = shape.kv_heads * std::max(shape.head_dim, shape.value_dim) / 8;
  while (!writes.empty()) {
    const auto some = writes.first(std::min(writes.size(), kWritesPerLaunch));
    writes = writes.subspan(some.size());
    std::ranges::copy(some, params.writes);
    int tokens = 0;
    for (const TileWrite& write : some) tokens = std::max(tokens, write.tile.size());
    const dim3 grid(CeilDiv(tokens * token_chunks, kThreads), 2, some.size());
    const cudaError_t error = Launch(queue, Append, grid, kThreads, 0, params);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

}  // namespace shardattn::cuda
