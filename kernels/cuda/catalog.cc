#include "kernels/cuda/catalog.h"

#include <algorithm>

namespace shardattn::cuda {
namespace {

// Measured on an H100: with more rows than this to a KV head, the prefill kernel is the faster.
constexpr int kMaxDecodeRows = 32;

// A block of any size expands all of its tiles, which takes longer than reading 4-bit codes once more.
constexpr int kQ4SpareRows = 24;

AttendKernels PortableKernels(const PoolShape& shape) {
  if (shape.latent) return decode::LatentKernels();
  if (IsHalf(shape.key_dtype) != IsHalf(shape.value_dtype)) return decode::MixedKernels(shape);
  if (shape.key_dtype == DType::kBFloat16) return decode::BFloat16Kernels(shape);
  if (shape.key_dtype == DType::kFloat16) return decode::Float16Kernels(shape);
  AttendKernels kernels = decode::CodedKernels(shape);
  if (shape.key_dtype != shape.value_dtype) return kernels;
  const auto own = shape.key_dtype == DType::kQ4
                       ? decode::Q4Kernels
                       : (shape.key_dtype == DType::kQ8 ? decode::Q8Kernels : decode::Float8Kernels);
  std::ranges::copy(own(shape), kernels.begin());
  return kernels;
}

AttendKernel PrefillKernel(const PoolShape& shape, bool float8_queries) {
  if (IsHalf(shape.key_dtype) && IsHalf(shape.value_dtype))
    return shape.dtype == DType::kBFloat16 ? hopper::BFloat16Prefill(shape) : hopper::Float16Prefill(shape);
  if (shape.key_dtype == DType::kBFloat16 || shape.value_dtype == DType::kBFloat16)
    return hopper::MixedPrefill(shape);
  // fp8 keys of 64 channels would fill only half a panel.
  const bool float8 = float8_queries && shape.key_dtype == DType::kScaledFloat8 && shape.head_dim > 64;
  return float8 ? hopper::Float8Prefill(shape) : hopper::ExpandingPrefill(shape);
}

}  // namespace

AttendKernels ChooseKernels(const PoolShape& shape, bool float8_queries, bool hopper) {
  if (hopper && shape.latent) return {hopper::Latent(shape)};
  AttendKernels kernels = PortableKernels(shape);
  if (!hopper) return kernels;
  std::erase_if(kernels, [](const AttendKernel& kernel) { return kernel.block_rows > kMaxDecodeRows; });
  kernels.push_back(PrefillKernel(shape, float8_queries));
  if (shape.key_dtype == DType::kQ4 && shape.value_dtype == DType::kQ4)
    kernels.back().spare_rows = kQ4SpareRows;
  return kernels;
}

}  // namespace shardattn::cuda
