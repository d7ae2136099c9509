#include "kernels/cpu/merge.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/merge.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardattn::cpu::HWY_NAMESPACE {

void MergeRows(const MergeJob& job, int64_t first, int64_t count) {
  constexpr int kChannelsAtOnce = 512;
  const size_t row_bytes = RowBytes(job.dtype, job.dim);
  for (int64_t row = first; row < first + count; ++row) {
    Mass mass;
    for (const StateRows& state : job.states) mass.max = std::max(mass.max, state.lse[row]);
    float weights[kMaxMergeStates];
    for (size_t i = 0; i < job.states.size(); ++i) weights[i] = mass.Add({job.states[i].lse[row], 1});

    for (int channel = 0; channel < job.dim; channel += kChannelsAtOnce) {
      HWY_ALIGN float storage[kChannelsAtOnce];
      const std::span<float> sums(storage, std::min(kChannelsAtOnce, job.dim - channel));
      std::ranges::fill(sums, 0);
      for (size_t i = 0; i < job.states.size(); ++i) {
        const StateRows& state = job.states[i];
        if (state.lse[row] != kEmpty)
          AddChannels(sums, weights[i], job.dtype, state.o + row * row_bytes, job.dim, channel);
      }
      StoreChannels(sums, mass.Normalizer(), job.out_dtype,
                    job.out + (row * job.dim + channel) * ElementBytes(job.out_dtype));
    }
    job.lse[row] = mass.Lse();
  }
}

void Narrow(std::span<const float> values, DType dtype, std::byte* out) {
  StoreChannels(values, 1, dtype, out);
}

}  // namespace shardattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardattn::cpu {

HWY_EXPORT(MergeRows);
HWY_EXPORT(Narrow);

void MergeRows(const MergeJob& job, int64_t first, int64_t count) {
  HWY_DYNAMIC_DISPATCH(MergeRows)(job, first, count);
}

void Narrow(std::span<const float> values, DType dtype, std::byte* out) {
  HWY_DYNAMIC_DISPATCH(Narrow)(values, dtype, out);
}

}  // namespace shardattn::cpu
#endif
