#include "kernels/cuda/decode.cuh"

namespace shardattn::cuda {

DecodeKernel BFloat16DecodeKernel(int dim, int variant) {
  return FindDecodeKernel<DType::kBFloat16>(dim, variant);
}

}  // namespace shardattn::cuda
