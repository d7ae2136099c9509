// Moves runs of a row's channels between memory, in any type, and fp32 registers.
#pragma once

#include "kernels/batch.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/state.h"
#include "kernels/types/floats.h"
#include "kernels/types/type_list.h"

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
        // In the fraction of 2^23, a code converts faster than by the instruction for that.
        values[i] = (__uint_as_float(element ^ 0x4B008000U) - 0x1.01p23F) * scale;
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

// Where one row of a call's output goes.
struct OutputRow {
  __device__ __forceinline__ OutputRow(const CallIo& call, size_t index, int dim)
      : dtype(call.out_dtype), o(call.out + index * OutputRowBytes(dtype, dim)), lse(call.lse + index) {}

  DType dtype;
  std::byte* o;
  float* lse;
};

// A row's state in memory.
struct Part {
  Mass mass;
  const float* row;
};

// One lane's share of the rows that `kLanes` neighbours work on. They take turns at runs of channels.
template <int kWidth, int kLanes = kWarpLanes>
class RowShare {
 public:
  __device__ __forceinline__ RowShare(uint32_t thread, int dim) : lane_(thread % kWarpLanes), dim_(dim) {}

  // Adds `count` parts, or the first `kAtMost` of them. part_at(i) says where one is.
  template <int kAtMost, class PartAt>
  __device__ __forceinline__ void Add(State<kWidth>& state, int count, PartAt part_at) const {
    // Past an end, the last part or run is loaded again: no branch, and no wait, stands between the loads.
    StoredChannels<DType::kFloat32, kRun> stored[kAtMost][kWidth / kRun];
    State<kWidth> parts[kAtMost];
#pragma unroll
    for (int part = 0; part < kAtMost; ++part) {
      const Part from = part_at(min(part, count - 1));
      parts[part].mass = from.mass;
#pragma unroll
      for (int i = 0; i < kWidth; i += kRun)
        stored[part][i / kRun].Load(reinterpret_cast<const std::byte*>(from.row), dim_,
                                    min(First(i), dim_ - kRun));
    }
    KeepOrder();
#pragma unroll
    for (int part = 0; part < kAtMost; ++part) {
      if (part >= count) parts[part].mass = {};
#pragma unroll
      for (int i = 0; i < kWidth; i += kRun)
        stored[part][i / kRun].Widen(reinterpret_cast<Run&>(parts[part].values[i]));
    }
    state.Add(parts);
  }

  __device__ __forceinline__ void StorePart(const State<kWidth>& state, Mass& mass, float* row) const {
    ForEachRun(state, [&](int first, const Run& run) {
      StoreChannels(DType::kFloat32, reinterpret_cast<std::byte*>(row), first, run);
    });
    if (leads()) mass = state.mass;
  }

  // Normalises the row and stores it with its LSE.
  __device__ __forceinline__ void Finish(State<kWidth> state, float sink, const OutputRow& to) const {
    const float normalizer = state.mass.Finish(sink);
#pragma unroll
    for (float& value : state.values) value *= normalizer;
    if (leads()) *to.lse = state.mass.Lse();
    if (to.dtype != DType::kScaledInt16) {
      return Types<DType::kFloat32, DType::kBFloat16, DType::kFloat16>::Choose(to.dtype, [&](auto dtype) {
        ForEachRun(state, [&](int first, const Run& run) { StoreChannels(dtype, to.o, first, run); });
      });
    }

    uint32_t largest = 0;
#pragma unroll
    for (const float value : state.values) largest = max(largest, MagnitudeBits(NanIfInfinite(value)));
    const uint32_t lanes = kAllLanes >> (kWarpLanes - kLanes) << (lane_ / kLanes * kLanes);
    const RowScale scale(__uint_as_float(__reduce_max_sync(lanes, largest)));
    ForEachRun(state, [&](int first, const Run& run) {
#pragma unroll
      for (int i = 0; i < kRun; i += 4) {  // These rows are aligned to only 8 bytes.
        *reinterpret_cast<uint2*>(to.o + (first + i) * sizeof(int16_t)) = {
            PackCodes(run[i], run[i + 1], scale.encode), PackCodes(run[i + 2], run[i + 3], scale.encode)};
      }
    });
    if (leads()) *reinterpret_cast<float2*>(to.o + dim_ * sizeof(int16_t)) = {scale.decode, 0};
  }

 private:
  static constexpr int kRun = kWidth < 8 ? kWidth : 8;
  using Run = float[kRun];

  __device__ __forceinline__ bool leads() const { return lane_ % kLanes == 0; }

  // The channel of the lane's value `index`, which starts a run.
  __device__ __forceinline__ int First(int index) const { return index * kLanes + lane_ % kLanes * kRun; }

  // Calls visit(first channel, values) for the lane's runs that are in the row.
  template <class Visit>
  __device__ __forceinline__ void ForEachRun(const State<kWidth>& state, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kWidth; i += kRun) {
      if (First(i) < dim_) visit(First(i), reinterpret_cast<const Run&>(state.values[i]));
    }
  }

  const uint32_t lane_;
  const int dim_;
};

}  // namespace shardattn::cuda
