// Short names for the types that tests use most.
#pragma once

#include "kernels/types/dtype.h"

namespace shardattn::testing {

inline constexpr DType kBf16 = DType::kBFloat16;
inline constexpr DType kFp16 = DType::kFloat16;
inline constexpr DType kFp32 = DType::kFloat32;
inline constexpr DType kFp8 = DType::kScaledFloat8;

}  // namespace shardattn::testing
