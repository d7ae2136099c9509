// The two products, on CuTe's wgmma. Each call only starts its work.
#pragma once

#include <cute/tensor.hpp>

#include "kernels/cuda/hopper/pipeline.cuh"

namespace shardattn::cuda::hopper {

template <DType kDType>
using Element =
    std::conditional_t<kDType == DType::kBFloat16, cute::bfloat16_t,
                       std::conditional_t<kDType == DType::kFloat16, cute::half_t, cute::float_e4m3_t>>;

// One lane's part of a product with `kColumns`: [eight columns][its two rows][its two columns].
template <int kColumns>
using Sums = float[kColumns / 8][2][2];

// The same, rounded to pairs of 16 bits, is the left operand of the next product.
template <int kColumns>
using Pairs = uint32_t[kColumns / 8][2];

// Keeps the compiler from moving a use of the sums across the start or the end of a product.
template <int kEighths>
__device__ __forceinline__ void Pin(float (&sums)[kEighths][2][2]) {
#pragma unroll
  for (int i = 0; i < 4 * kEighths; ++i) cute::warpgroup_fence_operand(sums[i / 4][i / 2 % 2][i % 2]);
}

// Waits for all but the latest `kPending` products, of which `sums` were the result.
template <int kPending, class... Results>
__device__ __forceinline__ void AwaitProducts(Results&... sums) {
  cute::warpgroup_wait<kPending>();
  (Pin(sums), ...);
}

template <int kColumns, class Mma, class Left, class Right>
__device__ __forceinline__ void StartProduct(Mma mma, Sums<kColumns>& sums, const Left& left,
                                             const Right& right, bool add, int parts = 1) {
  using cute::_;
  auto result = cute::make_tensor(
      cute::make_rmem_ptr(&sums[0][0][0]),
      cute::partition_shape_C(mma, cute::Shape<cute::Int<kGroupRows>, cute::Int<kColumns>>()));
  Pin(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < cute::size<2>(right); ++k) {
    mma.accumulate_ = add || k > 0 ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero;
    cute::gemm(mma, left(_, _, k), right(_, _, k), result);
    if ((k + 1) % (cute::size<2>(right) / parts) == 0) cute::warpgroup_commit_batch();
  }
}

// Returns `operand`, in a way that keeps the assembler from holding its descriptors in registers from one
// `step` to the next.
__device__ __forceinline__ const std::byte* Recomputed(const std::byte* operand, uint32_t step) {
  return operand + (step >> 31 << 10);
}

// scores (+)= queries · keysᵀ, over `kPanels` of each.
template <DType kDType, int kTokens, int kPanels>
__device__ __forceinline__ void StartScores(Sums<kTokens>& scores, const std::byte* queries,
                                            const std::byte* keys, bool add) {
  using T = Element<kDType>;
  using Rows = cute::Int<kGroupRows>;
  using Depth = cute::Int<kPanels * kPanelRowBytes / sizeof(T)>;
  const auto mma = cute::make_tiled_mma(
      cute::GMMA::ss_op_selector<T, T, float, cute::Shape<Rows, cute::Int<kTokens>, Depth>>());
  const auto operand = [](const std::byte* data, auto rows) {
    return cute::make_tensor(
        cute::make_smem_ptr(reinterpret_cast<const T*>(data)),
        cute::tile_to_shape(cute::GMMA::Layout_K_SW128_Atom<T>(), cute::make_shape(rows, Depth())));
  };
  const auto group = mma.get_slice(0);
  StartProduct<kTokens>(mma, scores, group.partition_fragment_A(operand(queries, Rows())),
                        group.partition_fragment_B(operand(keys, cute::Int<kTokens>())), add);
}

// out += weights · values, as `parts` products that each take some of the tokens.
template <DType kDType, int kTokens, int kDim, int kDimAtOnce = kDim>
__device__ __forceinline__ void StartValues(Sums<kDim>& out, const Pairs<kTokens>& weights,
                                            const std::byte* values, int parts = 1) {
  using T = Element<kDType>;
  using Rows = cute::Int<kGroupRows>;
  using Tokens = cute::Int<kTokens>;
  const auto mma = cute::make_tiled_mma(
      cute::GMMA::rs_op_selector<T, T, float, cute::Shape<Rows, cute::Int<kDimAtOnce>, Tokens>,
                                 cute::GMMA::Major::K, cute::GMMA::Major::MN>());
  const auto left = cute::make_tensor(cute::make_rmem_ptr(reinterpret_cast<const T*>(&weights[0][0])),
                                      cute::partition_shape_A(mma, cute::Shape<Rows, Tokens>()));
  const auto right = cute::make_tensor(
      cute::make_smem_ptr(reinterpret_cast<const T*>(values)),
      cute::tile_to_shape(cute::GMMA::Layout_MN_SW128_Atom<T>(), cute::Shape<cute::Int<kDim>, Tokens>(),
                          cute::Step<cute::_2, cute::_1>()));
  StartProduct<kDim>(mma, out, left, mma.get_slice(0).partition_fragment_B(right), /*add=*/true, parts);
}

}  // namespace shardattn::cuda::hopper
