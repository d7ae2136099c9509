#include "kernels/cuda/decode.cuh"

namespace shardattn::cuda {

DecodeKernel Float16DecodeKernel(int dim, int variant) {
  return FindDecodeKernel<DType::kFloat16>(dim, variant);
}

}  // namespace shardattn::cuda
