// Typed names for the instructions that the kernels use. All exist from sm_80 on.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/types/dtype.h"

namespace shardattn::cuda {

inline constexpr int kWarpLanes = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

__device__ __forceinline__ uint32_t Lane() { return threadIdx.x % kWarpLanes; }
__device__ __forceinline__ uint32_t Warp() { return threadIdx.x / kWarpLanes; }

// threadIdx.x, for code that runs seldom. What is computed from this is not kept in registers between its
// turns.
__device__ __forceinline__ uint32_t SeldomThread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// For a value that is the same in every lane, and that a whole warp is about to branch on. Unless the
// compiler knows that, it guards every later shuffle against divergence.
template <class T>
__device__ __forceinline__ T Uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// The assembler moves no instruction across this, which is an event that only a profiler would count.
__device__ __forceinline__ void KeepOrder() { asm volatile("pmevent 0;" ::: "memory"); }

// Shared memory is addressed in 32 bits.
__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ __forceinline__ T& SharedAt(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// The whole of a kernel's shared memory.
template <class T>
__device__ __forceinline__ T& DynamicShared() {
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

// See Queue::early_start. A block that never calls this allows it by ending.
__device__ __forceinline__ void AllowNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void AwaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Keeps the work on `pointers`, with its cache misses, from being put off until after a wait. None is 1.
template <class... T>
__device__ __forceinline__ void ComputeNow(const T*... pointers) {
  if (((reinterpret_cast<uintptr_t>(pointers) == 1) | ...)) __trap();
}

// Only a hint, and only from sm_90 on.
__device__ __forceinline__ void PrefetchToL2([[maybe_unused]] const void* from,
                                             [[maybe_unused]] uint32_t size) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(size));
#endif
}

// Starts copying 16 bytes to shared memory. Unless `read`, it writes zeros and leaves `from` untouched.
// It takes no cache hint: ptxas 13.0 can turn one into an illegal instruction.
__device__ __forceinline__ void CopyAsync(uint32_t to, const void* from, bool read) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read ? 16 : 0)
               : "memory");
}

// The same for 8 bytes.
__device__ __forceinline__ void CopyHalfChunkAsync(uint32_t to, const void* from, bool read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(read ? 8 : 0)
               : "memory");
}

__device__ __forceinline__ void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the latest `kPending`.
template <int kPending>
__device__ __forceinline__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8×8 matrices of 16-bit values. Lane l holds columns 2(l % 4) and 2(l % 4) + 1 of row l / 4 of each.
struct Matrices {
  uint32_t pairs[4];
};

// Lane l supplies the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ __forceinline__ Matrices LoadMatrices(uint32_t row_address) {
  Matrices m;
#define SHARDATTN_LDMATRIX(mode)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m.pairs[0]), "=r"(m.pairs[1]), "=r"(m.pairs[2]), "=r"(m.pairs[3])   \
               : "r"(row_address)                                                         \
               : "memory")
  if constexpr (kTransposed) {  // NOLINT(bugprone-branch-clone)
    SHARDATTN_LDMATRIX(".trans");
  } else {
    SHARDATTN_LDMATRIX("");
  }
#undef SHARDATTN_LDMATRIX
  return m;
}

template <bool kTransposed>
__device__ __forceinline__ uint2 LoadTwoMatrices(uint32_t row_address) {
  uint2 m;
  if constexpr (kTransposed) {  // NOLINT(bugprone-branch-clone)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m.x), "=r"(m.y)
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m.x), "=r"(m.y)
                 : "r"(row_address)
                 : "memory");
  }
  return m;
}

__device__ __forceinline__ uint32_t TransposeMatrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// sum (16×8) += a (16×16) · b (16×8). Lane l holds columns 2(l % 4) and 2(l % 4) + 1 of the sum: in
// sum[0] those of row l / 4, and in sum[1] those of row l / 4 + 8.
template <DType kDType>
__device__ __forceinline__ void MultiplyAdd(float (&sum)[2][2], const Matrices& a, const uint32_t (&b)[2]) {
#define SHARDATTN_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0][0]), "+f"(sum[0][1]), "+f"(sum[1][0]), "+f"(sum[1][1])   \
      : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kDType == DType::kBFloat16) {  // NOLINT(bugprone-branch-clone)
    SHARDATTN_MMA("bf16");
  } else {
    SHARDATTN_MMA("f16");
  }
#undef SHARDATTN_MMA
}

// Rounds two values to the nearest finite ones of a 16-bit type.
template <DType kDType>
__device__ __forceinline__ uint32_t PackPair(float low, float high) {
  uint32_t pair;
  if constexpr (kDType == DType::kBFloat16) {  // NOLINT(bugprone-branch-clone)
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Two products that are within int16's range, rounded to that. Adding is faster than converting.
__device__ __forceinline__ uint32_t PackCodes(float low, float high, float factor) {
  return __byte_perm(__float_as_uint(fmaf(low, factor, 0x1.8p23F)),
                     __float_as_uint(fmaf(high, factor, 0x1.8p23F)), 0x5410);
}

__device__ __forceinline__ float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Combines a value over the lanes that differ only in the bits from `kLowestBit` up to, but not including,
// `kEndBit`.
template <int kLowestBit, int kEndBit = kWarpLanes, class Combine>
__device__ __forceinline__ float ReduceLanes(float value, Combine combine) {
#pragma unroll
  for (int bit = kLowestBit; bit < kEndBit; bit *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

}  // namespace shardattn::cuda
