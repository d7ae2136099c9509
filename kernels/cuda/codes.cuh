// Turns stored codes into 16-bit operands, exactly, in one or two instructions for each pair.
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/ptx.cuh"
#include "kernels/types/floats.h"
#include "kernels/types/type_list.h"

namespace shardattn::cuda {

// What the tensor cores take a plane's elements as. Every code is a float16 value.
__host__ __device__ constexpr DType OperandType(DType stored) {
  return IsHalf(stored) ? stored : DType::kFloat16;
}

__device__ __forceinline__ uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ __forceinline__ uint32_t SubtractPairs(uint32_t a, uint32_t b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// (word & mask) | bits, which the compiler would make two instructions of, as each takes one constant.
__device__ __forceinline__ uint32_t MaskAndSet(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// A block's code goes into the fraction of a float16 whose last place, or fifth-last, is worth 1. It is then
// this much too high.
__host__ __device__ constexpr float CodeOffset(DType dtype, bool high) {
  return dtype == DType::kQ8 ? 1152 : (high ? 72 : 1032);
}

// Which bytes of a word make up the first of its two pairs.
enum class Pairing : uint8_t { kEvenBytes, kLowBytes };

// The four codes of a word, as float16 pairs. Of q4_0 it takes the low nibbles, or the `high` ones. It does
// not look for fp8's NaN, which a scale shows. With `kOffset`, a block's codes keep their CodeOffset().
template <DType kDType, Pairing kPairing, bool kOffset = false>
__device__ __forceinline__ uint2 UnpackCodes(uint32_t word, bool high = false) {
  const auto paired_as = [&](Pairing pairing) {
    return pairing == kPairing ? word : __byte_perm(word, 0, 0x3120);
  };
  uint2 pairs;
  if constexpr (kDType == DType::kScaledFloat8) {
#if __CUDA_ARCH__ >= 890
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h;}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(paired_as(Pairing::kLowBytes)));
#else
    const auto odd_bytes = [](uint32_t bytes) {
      return MultiplyPairs((bytes >> 1 & 0x3F803F80) | (bytes & 0x80008000), 0x5C005C00);  // By 2^8.
    };
    pairs = {odd_bytes(paired_as(Pairing::kEvenBytes) << 8), odd_bytes(paired_as(Pairing::kEvenBytes))};
#endif
    return pairs;
  } else if constexpr (kDType == DType::kQ8) {
    constexpr bool kEven = kPairing == Pairing::kEvenBytes;
    pairs = {__byte_perm(word, 0x64646464, kEven ? 0x4240 : 0x4140),
             __byte_perm(word, 0x64646464, kEven ? 0x4341 : 0x4342)};
  } else {
    const auto even_bytes = [&](uint32_t bytes) {
      return MaskAndSet(bytes, high ? 0x00F000F0 : 0x000F000F, high ? 0x54005400 : 0x64006400);
    };
    pairs = {even_bytes(paired_as(Pairing::kEvenBytes)), even_bytes(paired_as(Pairing::kEvenBytes) >> 8)};
  }
  const uint32_t offset = kDType == DType::kQ8 ? 0x64806480 : (high ? 0x54805480 : 0x64086408);
  return kOffset ? pairs : uint2{SubtractPairs(pairs.x, offset), SubtractPairs(pairs.y, offset)};
}

__device__ __forceinline__ float2 WidenPair(DType dtype, uint32_t pair) {
  if (dtype == DType::kFloat16) return __half22float2(reinterpret_cast<const __half2&>(pair));
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

__device__ __forceinline__ uint32_t PackPair(DType dtype, float low, float high) {
  return dtype == DType::kFloat16 ? PackPair<DType::kFloat16>(low, high)
                                  : PackPair<DType::kBFloat16>(low, high);
}

// The largest magnitude among the 16-bit values that it is given, rounded down to a power of two. A NaN
// counts as infinite, and what is below the smallest normal number as that.
class LargestPower {
 public:
  __device__ __forceinline__ explicit LargestPower(DType dtype) : dtype_(dtype) {
    tops_.x = dtype == DType::kFloat16 ? 0x0400 : 0x0080;
  }

  __device__ __forceinline__ LargestPower& Add(uint4 words) {
    const uint32_t exponents = dtype_ == DType::kFloat16 ? 0x7C007C00 : 0x7F807F80;
    tops_.x = __vimax3_u16x2(tops_.x, words.x & exponents, words.y & exponents);
    tops_.y = __vimax3_u16x2(tops_.y, words.z & exponents, words.w & exponents);
    return *this;
  }

  __device__ __forceinline__ float value() const {
    const uint32_t top = __vmaxu2(tops_.x, tops_.y);
    return WidenPair(dtype_, max(top, top << 16)).y;
  }

 private:
  const DType dtype_;
  uint2 tops_ = {};
};

// Two fp8 codes of a caller's, NaN included.
__device__ __forceinline__ float2 WidenCodes(uint32_t codes) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(static_cast<__nv_fp8x2_storage_t>(codes), __NV_E4M3));
}

// Eight of them, in a 16-bit type.
__device__ __forceinline__ uint4 WidenChunk(DType dtype, uint2 codes) {
  const auto widen = [&](uint32_t two) {
    const float2 pair = WidenCodes(two);
    return PackPair(dtype, pair.x, pair.y);
  };
  return {widen(codes.x), widen(codes.x >> 16), widen(codes.y), widen(codes.y >> 16)};
}

// A power of two, and its inverse, that bring a magnitude to the top of float16's range: [2^14, 2^15).
// The inverse is NaN if the magnitude is infinite.
struct Float16Fit {
  __device__ __forceinline__ explicit Float16Fit(float magnitude) {
    const uint32_t exponent = min(max(__float_as_uint(magnitude) >> 23, 64U), 254U);
    factor = __uint_as_float((268 - exponent) << 23);
    inverse = __uint_as_float((exponent - 14) << 23) + magnitude * 0;
  }

  float factor;
  float inverse;
};

}  // namespace shardattn::cuda
