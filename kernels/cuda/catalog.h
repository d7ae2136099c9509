// The attention kernels that are compiled, and which of them serve a pool.
#pragma once

#include <vector>

#include "kernels/cuda/launch.h"

namespace shardattn::cuda {

struct AttendKernel {
  void (*function)(AttendParams);
  int threads;
  int shared_bytes;
  int block_rows;
  int step_tiles;

  // See PlanOptions.
  int min_share = 1;
  int item_cost = 1;
  int join_cost = 2;

  // An entry's last block costs less in a smaller kernel if it has no more rows than this.
  int spare_rows = 0;
};

// By rising number of rows. As a rule, an entry goes to the first that has room for all of its rows, or else
// to the last.
using AttendKernels = std::vector<AttendKernel>;

AttendKernels ChooseKernels(const PoolShape& shape, bool float8_queries, bool hopper);

// Each family is in a file of its own.
namespace decode {
AttendKernels BFloat16Kernels(const PoolShape& shape);
AttendKernels Float16Kernels(const PoolShape& shape);
AttendKernels MixedKernels(const PoolShape& shape);  // One plane is compressed.
AttendKernels CodedKernels(const PoolShape& shape);  // Both are.

// These take the place of the first of CodedKernels() where both planes have the one format.
AttendKernels Float8Kernels(const PoolShape& shape);
AttendKernels Q8Kernels(const PoolShape& shape);
AttendKernels Q4Kernels(const PoolShape& shape);

AttendKernels LatentKernels();
}  // namespace decode

namespace hopper {
AttendKernel BFloat16Prefill(const PoolShape& shape);
AttendKernel Float16Prefill(const PoolShape& shape);
AttendKernel ExpandingPrefill(const PoolShape& shape);
AttendKernel MixedPrefill(const PoolShape& shape);   // One plane is bfloat16, and the other compressed.
AttendKernel Float8Prefill(const PoolShape& shape);  // For fp8 queries and keys.
AttendKernel Latent(const PoolShape& shape);
}  // namespace hopper

}  // namespace shardattn::cuda
