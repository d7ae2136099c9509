// The 16-bit floating-point types, one value at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/types/dtype.h"

namespace shardattn {

// The largest finite value of a 16-bit type.
constexpr float LargestHalf(DType dtype) { return dtype == DType::kFloat16 ? 65504.0F : 0x1.FEp127F; }

// An infinite result is an overflow, and must not be mistaken for a value to saturate, or for a mask.
SHARDATTN_HOST_DEVICE float NanIfInfinite(float value) { return value * 0 + value; }

inline float WidenHalf(DType dtype, uint16_t bits) {
  if (dtype == DType::kBFloat16) return std::bit_cast<float>(uint32_t{bits} << 16);
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t rest = uint32_t{bits & 0x7FFFU} << 13;
  if ((bits & 0x7C00) == 0x7C00) return std::bit_cast<float>(sign | rest | 0x7F800000U);
  return std::bit_cast<float>(sign | rest) * 0x1p112F;  // Moves the exponent's bias from 15 to 127.
}

// Rounds to the nearest finite value, ties to even. An infinity becomes NaN.
inline uint16_t NarrowHalf(DType dtype, float value) {
  if (!std::isfinite(value)) return 0x7FFF;
  value = std::clamp(value, -LargestHalf(dtype), LargestHalf(dtype));
  const auto round_off = [](uint32_t bits, int count) {
    return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
  };
  if (dtype == DType::kBFloat16) return round_off(std::bit_cast<uint32_t>(value), 16);
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  // Floats near 0.5 are as far apart as subnormal halves, so the addition does the rounding.
  if (magnitude < 0x1p-14F) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7FF);
  return sign | round_off(std::bit_cast<uint32_t>(magnitude * 0x1p-112F), 13);
}

}  // namespace shardattn
