// The element types of tensors. A row is one head of one token.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/types/portable.h"

namespace shardattn {

enum class DType : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  // For partial states only. A row is its int16 codes, then an fp32 scale, then four zero bytes.
  kScaledInt16,
  // e4m3 codes, whose scales come with the call.
  kFloat8,
  // A row is its e4m3 codes, then an fp32 scale.
  kScaledFloat8,
  // ggml's q8_0 and q4_0. A row is blocks of 32 values, each an fp16 scale and then its codes.
  kQ8,
  kQ4,
  // For masks only. Element i is bit i % 8 of byte i / 8 of its row.
  kBits,
};

inline constexpr int kBlockValues = 32;

SHARDATTN_HOST_DEVICE constexpr bool IsHalf(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}
SHARDATTN_HOST_DEVICE constexpr bool IsFloat(DType dtype) {
  return dtype == DType::kFloat32 || IsHalf(dtype);
}
SHARDATTN_HOST_DEVICE constexpr bool IsBlocks(DType dtype) {
  return dtype == DType::kQ8 || dtype == DType::kQ4;
}

// Without its share of a scale.
SHARDATTN_HOST_DEVICE constexpr int ElementBits(DType dtype) {
  if (dtype <= DType::kScaledInt16) return dtype == DType::kFloat32 ? 32 : 16;
  if (dtype <= DType::kQ8) return 8;
  return dtype == DType::kQ4 ? 4 : 1;
}

SHARDATTN_HOST_DEVICE constexpr size_t CodeBytes(DType dtype, size_t dim) {
  return (dim * ElementBits(dtype) + 7) / 8;
}

// For the types that attention's output can have: those up to kScaledInt16.
SHARDATTN_HOST_DEVICE constexpr size_t OutputRowBytes(DType dtype, size_t dim) {
  return dim * (dtype == DType::kFloat32 ? 4 : 2) + (dtype == DType::kScaledInt16 ? 8 : 0);
}

SHARDATTN_HOST_DEVICE constexpr size_t RowBytes(DType dtype, size_t dim) {
  if (dtype <= DType::kScaledInt16) return OutputRowBytes(dtype, dim);
  const size_t codes = CodeBytes(dtype, dim);
  if (dtype == DType::kScaledFloat8) return codes + 4;
  return IsBlocks(dtype) ? codes + dim / kBlockValues * 2 : codes;
}

constexpr const char* Name(DType dtype) {
  constexpr const char* kNames[] = {"float32",       "bfloat16", "float16", "scaled_int16", "float8",
                                    "scaled_float8", "q8_0",     "q4_0",    "bits"};
  return kNames[static_cast<int>(dtype)];
}

}  // namespace shardattn
