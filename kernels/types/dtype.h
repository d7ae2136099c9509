// The element types of tensors.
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
};

SHARDATTN_HOST_DEVICE constexpr size_t ElementBytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// The size of one head of one token.
SHARDATTN_HOST_DEVICE constexpr size_t RowBytes(DType dtype, int64_t dim) {
  return dim * ElementBytes(dtype) + (dtype == DType::kScaledInt16 ? 8 : 0);
}

constexpr bool IsHalf(DType dtype) { return dtype == DType::kBFloat16 || dtype == DType::kFloat16; }

constexpr const char* Name(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return "float32";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat16:
      return "float16";
    case DType::kScaledInt16:
      return "scaled_int16";
  }
  return "unknown";
}

}  // namespace shardattn
