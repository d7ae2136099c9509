// What lets one definition serve both the host and the GPU.
#pragma once

#ifdef __CUDACC__
#define SHARDATTN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SHARDATTN_HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define SHARDATTN_UNROLL _Pragma("unroll")
#else
#define SHARDATTN_UNROLL
#endif

namespace shardattn {

template <class T>
SHARDATTN_HOST_DEVICE constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace shardattn
