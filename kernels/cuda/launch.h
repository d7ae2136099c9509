// What the host needs to start the kernels. It is plain C++, so that only the kernels go through nvcc.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <span>

#include "kernels/batch.h"
#include "kernels/planner.h"
#include "kernels/prefixes.h"
#include "kernels/state.h"

namespace shardattn::cuda {

// Where kernels go.
struct Queue {
  cudaStream_t stream;

  // Hopper and later can start a kernel while the one before it still runs. Every kernel here waits for its
  // predecessor before it touches anything but a plan.
  bool early_start;
};

// With `most_shared`, the kernel asks for the split of L1 and shared memory that the attention kernels have.
template <class Params>
cudaError_t Launch(Queue queue, void (*kernel)(Params), dim3 grid, dim3 block, size_t shared_bytes,
                   const Params& params, bool most_shared = false) {
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
  attributes[1].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  const unsigned count = queue.early_start ? (most_shared ? 2 : 1) : 0;
  const cudaLaunchConfig_t config{grid, block, shared_bytes, queue.stream, attributes, count};
  void* arguments[] = {const_cast<Params*>(&params)};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments);
}

inline constexpr float kHugeStored = 0x1p53F;
inline constexpr float kHugeQuery = 0x1p64F;

// A pool as kernels see it.
struct PoolView {
  SHARDATTN_HOST_DEVICE std::byte* Head(uint32_t layer, uint32_t page, uint32_t kv_head) const {
    return pages + layout.Offset(layer, page, kv_head);
  }

  std::byte* pages;
  unsigned long long* clamped_values;

  // Becomes 1 once a 16-bit plane may hold a magnitude of kHugeStored or more. Until then, and for queries
  // below kHugeQuery, no product overflows.
  uint32_t* holds_huge;
  PoolShape shape;
  PoolLayout layout;
};

// The partial states of split blocks, not normalised.
struct Scratch {
  float* values;  // [rows, value_dim].
  Mass* masses;   // [rows].
  float* totals;  // kTotalsPerWorker for each multiprocessor: see hopper::Output.
};
inline constexpr int kTotalsPerWorker = 34 << 10;

// A tensor map copies 64 slots of this many bytes of codes: a panel.
inline constexpr int kPanelRowBytes = 128;

// For the attention kernels and for the join of their splits.
struct AttendParams {
  SHARDATTN_HOST_DEVICE uint32_t query_bytes() const {
    return pool.shape.head_dim * (float8_queries ? 1 : 2);
  }

  SHARDATTN_HOST_DEVICE const std::byte* Query(const WorkItem& item, int32_t row) const {
    const bool staged = staged_queries != nullptr && item.join_row != WorkItem::kNone;
    const std::byte* given = calls[item.block.call].q + item.block.TensorRow(row, heads) * query_bytes();
    return staged ? staged_queries + (item.join_row + row) * query_bytes() : given;
  }

  const WorkItem* items;
  const Join* joins;
  const Tile* tiles;
  int32_t last_tile;  // An index that may be read even if there are no tiles.
  bool float8_queries;
  bool streams;  // See Pass.
  PoolView pool;
  const CUtensorMap* tensor_maps;  // See hopper::MakeTensorMaps().
  Scratch scratch;
  std::byte* staged_queries;  // [scratch rows, head_dim], or null if split blocks read Q where it is.
  Heads heads;
  Mask mask;
  CallIo calls[kMaxCallsPerLaunch];
};

struct CascadeParams {
  const CallToken* gathered;
  const JoinedToken* joined;
  const int32_t* links;
  CascadeMemory memory;
  uint32_t query_bytes;  // Of one token.
  int32_t heads;
  int32_t dim;  // Of a value.
  CallIo calls[kMaxCallsPerLaunch];
};

cudaError_t LaunchGatherQueries(Queue queue, const CascadeParams& params, size_t tokens);
cudaError_t LaunchJoinStems(Queue queue, const CascadeParams& params, size_t tokens);
cudaError_t LaunchStageQueries(Queue queue, const AttendParams& params, std::span<const Join> joins);
cudaError_t LaunchJoin(Queue queue, const AttendParams& params, std::span<const Join> joins, int64_t longest);
cudaError_t LaunchMerge(Queue queue, const MergeJob& job);
cudaError_t LaunchAppend(Queue queue, const PoolView& pool, const RowLayouts& layouts,
                         std::span<const TileRows> writes);
cudaError_t LaunchRead(Queue queue, const PoolView& pool, const RowLayouts& layouts,
                       std::span<const TileRows> reads);

}  // namespace shardattn::cuda
