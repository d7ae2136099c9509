// What the host needs to start the kernels. It is plain C++, so that only the kernels go through nvcc.
#pragma once

#include <cuda_runtime.h>

#include <span>

#include "kernels/batch.h"
#include "kernels/planner.h"
#include "kernels/state.h"

namespace shardattn::cuda {

// Where kernels go.
struct Queue {
  cudaStream_t stream;

  // Hopper and later can start a kernel while the one before it still runs. Every kernel here waits for its
  // predecessor before it touches anything but a plan.
  bool early_start;
};

template <class Params>
cudaError_t Launch(Queue queue, void (*kernel)(Params), dim3 grid, dim3 block, size_t shared_bytes,
                   const Params& params) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid,         block,      shared_bytes,
                                  queue.stream, &attribute, queue.early_start ? 1U : 0U};
  void* arguments[] = {const_cast<Params*>(&params)};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments);
}

// The partial states of split blocks, not normalised.
struct Scratch {
  float* values;  // [rows, value_dim].
  Mass* masses;   // [rows].
};

// For the decode kernel and for the join of its splits.
struct AttendParams {
  const WorkItem* items;
  const Join* joins;
  const Tile* tiles;
  int32_t tile_count;
  const std::byte* pool;
  PoolShape shape;
  PoolStrides strides;
  Scratch scratch;
  std::byte* staged_queries;  // [scratch rows, head_dim], or null if split blocks read Q where it is.
  Heads heads;
  Mask mask;
  CallIo calls[kMaxCallsPerLaunch];
};

inline constexpr int kDecodeThreads = 128;

// The decode kernel is compiled for blocks of 8, 16, 32 and 64 rows.
inline constexpr int kDecodeVariants = 4;
inline constexpr int kMaxBlockRows = 64;

struct DecodeKernel {
  void (*function)(AttendParams);
  int block_rows;
  int shared_bytes;
};

// Each is in a file of its own. `dim` is the larger of the two head sizes.
DecodeKernel BFloat16DecodeKernel(int dim, int variant);
DecodeKernel Float16DecodeKernel(int dim, int variant);

cudaError_t LaunchStageQueries(Queue queue, const AttendParams& params, std::span<const Join> joins);
cudaError_t LaunchJoin(Queue queue, const AttendParams& params, std::span<const Join> joins);
cudaError_t LaunchMerge(Queue queue, const MergeJob& job);
cudaError_t LaunchAppend(Queue queue, std::byte* pool, const PoolShape& shape,
                         std::span<const TileWrite> writes);

}  // namespace shardattn::cuda
