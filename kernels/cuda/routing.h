// Chooses a kernel for each entry of a batch.
#pragma once

#include <span>
#include <vector>

#include "kernels/cuda/catalog.h"

namespace shardattn::cuda {

// A kernel as one GPU runs it.
struct LoadedKernel : AttendKernel {
  int workers;  // Thread blocks that run at once.
  int64_t scratch_rows;
};

// Returns the entries of each of `kernels`, which are in the order of AttendKernels. Each query is in one of
// them. With `by_rows_alone`, an entry stays whole, and its kernel depends on nothing but its number of rows.
std::vector<std::vector<BatchEntry>> Route(const Batch& batch, int32_t kv_heads,
                                           std::span<const LoadedKernel> kernels, bool by_rows_alone);

}  // namespace shardattn::cuda
