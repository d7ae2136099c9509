// How the warpgroups of a Hopper kernel hand shared memory to each other.
#pragma once

#include <cuda_awbarrier_primitives.h>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/ptx.cuh"

namespace shardattn::cuda::hopper {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpLanes;
inline constexpr int kGroupRows = 64;  // The M side of wgmma.
inline constexpr int kMaxSharedBytes = 227 << 10;

// An operand is panels of [rows][128 bytes], in TMA's 128-byte swizzle.
inline constexpr int kPanelChannels = kPanelRowBytes / 2;
__device__ __forceinline__ uint32_t ChunkOffset(uint32_t rows, uint32_t row, uint32_t chunk) {
  return (chunk / 8 * rows + row) * kPanelRowBytes + (chunk % 8 ^ row % 8) * 16;
}

__device__ __forceinline__ int Group() { return Uniform(threadIdx.x / kGroupThreads); }
__device__ __forceinline__ uint32_t GroupWarp() { return Warp() % kGroupWarps; }

// A lane of a warpgroup holds two rows of a product, and columns 2(l % 4) and 2(l % 4) + 1 of every eight.
__device__ __forceinline__ int GroupRow(int which) {
  const uint32_t thread = SeldomThread();
  return thread % kGroupThreads / kWarpLanes * 16 + which * 8 + thread % kWarpLanes / 4;
}

// compute-sanitizer's racecheck follows neither an arrival that one lane makes for its warp, nor a hardware
// barrier between two warpgroups. A build for it has every lane arrive, at barriers in shared memory.
#ifdef SHARDATTN_RACECHECK
inline constexpr bool kForRacecheck = true;
#else
inline constexpr bool kForRacecheck = false;
#endif

// Hardware barriers. 0 is that of __syncthreads().
__device__ __forceinline__ void Meet(int barrier, int groups) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(groups * kGroupThreads) : "memory");
}
__device__ __forceinline__ void Signal(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(2 * kGroupThreads) : "memory");
}

// Those of the hardware barriers by which two warpgroups hand each other shared memory.
template <int kCount>
struct PairBarriers {
  __device__ __forceinline__ void Init() {
    for (int i = 0; kForRacecheck && i < kCount; ++i) __mbarrier_init(&stand_ins[i], 2 * kGroupThreads);
  }

  __device__ __forceinline__ void Meet(int barrier) {
    if constexpr (!kForRacecheck) return hopper::Meet(barrier, 2);
    const __mbarrier_token_t phase = __mbarrier_arrive(&stand_ins[barrier]);
    while (!__mbarrier_test_wait(&stand_ins[barrier], phase)) {
    }
    __syncwarp();
  }

  __device__ __forceinline__ void Signal(int barrier) {
    if constexpr (!kForRacecheck) return hopper::Signal(barrier);
    __mbarrier_arrive(&stand_ins[barrier]);
  }

  __mbarrier_t stand_ins[kCount];
};

// The barriers of a ring of buffers, of which step s of a worker uses s % kStages.
template <int kStages>
struct RingBarriers {
  static constexpr int kArrivals = kForRacecheck ? kWarpLanes : 1;  // Of a warp.

  // Each warp that fills a buffer arrives once, and so does each that reads it last.
  __device__ __forceinline__ void Init(int filling_warps, int reading_warps) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(filling_warps * kArrivals);
      empty[stage].init(reading_warps * kArrivals);
    }
  }

  __device__ __forceinline__ void AwaitEmpty(uint32_t step) {
    empty[step % kStages].wait(step / kStages % 2 ^ 1);
  }
  __device__ __forceinline__ void AwaitFull(uint32_t step) { full[step % kStages].wait(step / kStages % 2); }

  // Asking takes a while even if it is full, so this lets a warp ask sooner than it has to know.
  __device__ __forceinline__ bool IsFull(uint32_t step) {
    return !kForRacecheck && full[step % kStages].test_wait(step / kStages % 2);
  }

  // After ordinary stores, which the tensor cores see only through a fence.
  __device__ __forceinline__ void Publish(uint32_t step) {
    cutlass::arch::fence_view_async_shared();
    Arrive(step);
  }

  __device__ __forceinline__ void Arrive(uint32_t step) {
    __syncwarp();
    if (kForRacecheck || cute::elect_one_sync() != 0) full[step % kStages].arrive();
  }

  __device__ __forceinline__ void Release(uint32_t step) {
    __syncwarp();
    if (kForRacecheck || cute::elect_one_sync() != 0) empty[step % kStages].arrive();
  }

  cutlass::arch::ClusterTransactionBarrier full[kStages];
  cutlass::arch::ClusterBarrier empty[kStages];
};

template <int kPanelCount, int kStepTiles, int kStageCount>
struct alignas(1024) RingBuffers {
  static constexpr int kPanels = kPanelCount;
  static constexpr int kStages = kStageCount;
  static constexpr int kTokens = kStepTiles * kPageTokens;
  static constexpr int kBytes = kPanels * kTokens * kPanelRowBytes;

  __device__ __forceinline__ std::byte* operator[](uint32_t step) { return stages[step % kStages]; }

  std::byte stages[kStages][kBytes];
};

}  // namespace shardattn::cuda::hopper
