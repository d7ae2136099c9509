// The CPU's merge_attn_states and narrowing. They run on the calling thread and need no device.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/batch.h"

namespace shardattn::cpu {

// Does `count` of the job's rows, from `first` on.
void MergeRows(const MergeJob& job, int64_t first, int64_t count);

// Rounds `values` to a 16-bit type, as NarrowHalf() does.
void Narrow(std::span<const float> values, DType dtype, std::byte* out);

}  // namespace shardattn::cpu
