// Moves runs of a row's channels between memory, in any type, and fp32 registers.
#pragma once

#include "kernels/batch.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/state.h"
#include "kernels/types/floats.h"

namespace shardattn::cuda {

// `kWidth` elements that move in as few instructions as their size allows.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Packed {
  T elements[kWidth];
};

// Channels as they lie in memory. Loading and widening are apart so that many loads can be in flight.
template <DType kDType, int kWidth>
struct StoredChannels {
  using Element = std::conditional_t<kDType == DType::kFloat32, float, uint16_t>;

  __device__ __forceinline__ void Load(const std::byte* row, int dim, int first) {
    packed = *reinterpret_cast<const Packed<Element, kWidth>*>(row + first * sizeof(Element));
    if constexpr (kDType == DType::kScaledInt16)
      scale = *reinterpret_cast<const float*>(row + dim * sizeof(Element));
  }

  __device__ __forceinline__ void Widen(float (&values)[kWidth]) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Element element = packed.elements[i];
      if constexpr (kDType == DType::kFloat32) {
        values[i] = element;
      } else if constexpr (kDType == DType::kBFloat16) {
        values[i] = __bfloat162float(__ushort_as_bfloat16(element));
      } else if constexpr (kDType == DType::kFloat16) {
        values[i] = __half2float(__ushort_as_half(element));
      } else {
        values[i] = static_cast<int16_t>(element) * scale;
      }
    }
  }

  Packed<Element, kWidth> packed;
  float scale;
};

template <DType kDType, int kWidth>
__device__ __forceinline__ void StoreHalves(std::byte* to, const float (&values)[kWidth]) {
  const auto narrow = [&](int low, int high) {
    return PackPair<kDType>(NanIfInfinite(values[low]), NanIfInfinite(values[high]));
  };
  if constexpr (kWidth == 1) {
    *reinterpret_cast<uint16_t*>(to) = static_cast<uint16_t>(narrow(0, 0));
  } else {
    Packed<uint32_t, kWidth / 2> pairs;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) pairs.elements[i] = narrow(2 * i, 2 * i + 1);
    *reinterpret_cast<decltype(pairs)*>(to) = pairs;
  }
}

// Stores channels from `first` on in a row of a floating-point type.
template <int kWidth>
__device__ __forceinline__ void StoreChannels(DType dtype, std::byte* row, int first,
                                              const float (&values)[kWidth]) {
  std::byte* to = row + first * (dtype == DType::kFloat32 ? 4 : 2);
  if (dtype == DType::kBFloat16) {
    StoreHalves<DType::kBFloat16>(to, values);
  } else if (dtype == DType::kFloat16) {
    StoreHalves<DType::kFloat16>(to, values);
  } else {
    Packed<float, kWidth> floats;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) floats.elements[i] = NanIfInfinite(values[i]);
    *reinterpret_cast<decltype(floats)*>(to) = floats;
  }
}

// A warp that finishes a whole row gives each lane this many channels.
constexpr int LaneChannels(int dim) { return dim > 8 * kWarpLanes ? 16 : (dim > 4 * kWarpLanes ? 8 : 4); }

// A row of fp32 channels, as one lane of such a warp reads it.
template <int kWidth>
__device__ __forceinline__ State<kWidth> LoadState(const Mass& mass, const float* channels, bool in_row) {
  State<kWidth> state{mass, {}};
  if (in_row) {
    StoredChannels<DType::kFloat32, kWidth> stored;
    stored.Load(reinterpret_cast<const std::byte*>(channels), 0, 0);
    stored.Widen(state.values);
  }
  return state;
}

// Normalises one output row and stores it with its LSE. A whole warp calls this.
template <int kWidth>
__device__ __forceinline__ void FinishRow(State<kWidth> state, float sink, const CallIo& call, size_t index,
                                          int dim) {
  const int lane = threadIdx.x % kWarpLanes;
  const int first = lane * kWidth;
  std::byte* row = call.out + index * RowBytes(call.out_dtype, dim);
  const float normalizer = state.mass.Finish(sink);
#pragma unroll
  for (float& value : state.values) value *= normalizer;
  if (lane == 0) call.lse[index] = state.mass.Lse();
  if (call.out_dtype != DType::kScaledInt16) {
    if (first < dim) StoreChannels(call.out_dtype, row, first, state.values);
    return;
  }

  uint32_t largest = 0;
#pragma unroll
  for (const float value : state.values) largest = max(largest, MagnitudeBits(NanIfInfinite(value)));
  const RowScale scale(__uint_as_float(__reduce_max_sync(kAllLanes, first < dim ? largest : 0)));
#pragma unroll
  for (int run = 0; run < kWidth; run += 4) {  // These rows are aligned to only 8 bytes.
    Packed<int16_t, 4> codes;
#pragma unroll
    for (int i = 0; i < 4; ++i) codes.elements[i] = __float2int_rn(state.values[run + i] * scale.encode);
    if (first < dim) reinterpret_cast<decltype(codes)*>(row)[(first + run) / 4] = codes;
  }
  if (lane == 0) *reinterpret_cast<float2*>(row + dim * sizeof(int16_t)) = {scale.decode, 0};
}

}  // namespace shardattn::cuda
