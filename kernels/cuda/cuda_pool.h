#pragma once

#include <memory>

#include "kernels/cuda/gpu.h"
#include "kernels/device.h"

namespace shardattn::cuda {

// `gpu` outlives the pool.
StatusOr<std::unique_ptr<Pool>> CreatePool(const Gpu& gpu, const PoolShape& shape);

}  // namespace shardattn::cuda
