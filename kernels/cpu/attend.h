// Paged attention on the CPU. In a page, a head's keys are [dim][slot] and its values [slot][dim], so that
// both products run along vectors with no sums across lanes.
#pragma once

#include <vector>

#include "kernels/batch.h"
#include "kernels/planner.h"
#include "kernels/state.h"

namespace shardattn::cpu {

inline constexpr int kBlockRows = 32;

// Everything that the threads of one launch share.
struct Launch {
  const std::byte* pool;
  PoolShape shape;
  Batch batch;
  Heads heads;
  std::vector<CallIo> calls;
  Plan plan;

  // The partial states of split blocks, not normalised.
  std::vector<float> scratch_values;
  std::vector<Mass> scratch_masses;
};

void AttendItem(Launch& launch, const WorkItem& item);

// Runs once every item has finished.
void JoinSplits(const Launch& launch, const Join& join);

void WriteTile(std::byte* pool, const PoolShape& shape, const TileWrite& write);

}  // namespace shardattn::cpu
