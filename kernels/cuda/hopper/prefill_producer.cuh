// Fills the prefill kernel's rings of keys and values.
#pragma once

#include "kernels/cuda/hopper/prefill_config.cuh"

namespace shardattn::cuda::hopper {

template <class Config>
__device__ __forceinline__ void ProduceByTma(const AttendParams& params, typename Config::Shared& shared) {
  // One warp for each ring, so that neither waits for the other's buffers.
  const uint32_t plane = Uniform(Warp());
  if (plane > PoolLayout::kValues) {
    if (plane == kGroupWarps - 1) PlanCursor(params).PrefetchFirst(Config::kStepTiles);
    return;
  }
  AcquireMap(params, plane);
  StepCursor<Config::kStepTiles> cursor(params);
  for (uint32_t index = 0; cursor.Next(); ++index) {
    const auto step = cursor.step();
    AcquireShortMaps(params, step, plane);
    if (index == 0) AwaitPreviousKernel();
    if (plane == PoolLayout::kKeys) {
      shared.key_barriers.AwaitEmpty(index);
      if (Lane() == 0) shared.labels[index % kLabels].step = step;
      Copy(params, step, index, PoolLayout::kKeys, 0, shared.keys, shared.key_barriers);
    } else {
      shared.value_barriers.AwaitEmpty(index);
      Copy(params, step, index, PoolLayout::kValues, 0, shared.values, shared.value_barriers);
    }
  }
}

// A round does the keys of one step and the values of the step before, which is the order in which their
// buffers come free. After each plane it starts copying that plane's next codes.
template <class Config, class PlaneTypes>
class ExpandingProducer {
 public:
  __device__ __forceinline__ ExpandingProducer(const AttendParams& params, typename Config::Shared& shared)
      : params_(params),
        shared_(shared),
        cursor_(params),
        keys_(params.pool.layout.planes[PoolLayout::kKeys], shared.raw_keys) {}

  __device__ __forceinline__ void Run() {
    if (!ExpandsKeys()) AcquireMap(params_, PoolLayout::kKeys);
    if (!ExpandsValues()) AcquireMap(params_, PoolLayout::kValues);
    AwaitPreviousKernel();
    bool more = FetchKeys();
    if (!more) return;
    typename ValueExpander::Scales earlier_multipliers{};
    CommitCopies();
    for (uint32_t index = 0;; ++index) {
      const TokenRun run = run_;
      const bool has_keys = more;
      typename ValueExpander::Scales multipliers{};
      if (has_keys) {
        if constexpr (Config::kValueFactors)
          multipliers = Values(0).Split(value_scales_, Label(index).factors[PoolLayout::kValues]);
        FeedKeys(index);
        more = FetchKeys();
      } else {
        CommitCopies();
      }
      const auto fetch_values = [&] {
        if (has_keys && ExpandsValues()) Values(index).CopyCodes(run);
        CommitCopies();
      };
      if constexpr (Config::kRawValueStages > 1) fetch_values();
      if (index > 0) FeedValues(index - 1, earlier_multipliers);
      if (!has_keys) return;
      if constexpr (Config::kRawValueStages == 1) fetch_values();
      earlier_multipliers = multipliers;
    }
  }

 private:
  using KeyExpander = Expander<PlaneTypes, Config::kKeyDim, Config::kStepTiles>;
  using ValueExpander = Expander<PlaneTypes, Config::kValueDim, Config::kStepTiles>;

  __device__ __forceinline__ ValueExpander Values(uint32_t index) const {
    return {params_.pool.layout.planes[PoolLayout::kValues],
            shared_.raw_values[index % Config::kRawValueStages]};
  }

  __device__ __forceinline__ bool ExpandsKeys() const {
    return Config::kKeyFeed == Feed::kExpanded && !IsHalf(keys_.dtype());
  }
  __device__ __forceinline__ bool ExpandsValues() const {
    return Config::kValueFactors && !IsHalf(Values(0).dtype());
  }
  __device__ __forceinline__ auto& Label(uint32_t index) const { return shared_.labels[index % kLabels]; }

  // The warps take turns at what only one need do for a step. One that always did it would lag.
  __device__ __forceinline__ bool OnDuty(uint32_t index) const { return index % kGroupWarps == warp_; }

  // Moves to the next step, unless there is none, and asks for its scales and its keys' codes.
  __device__ __forceinline__ bool FetchKeys() {
    const bool exists = cursor_.Next();
    if (exists) {
      run_ = cursor_.Quarter(warp_);
      if constexpr (Config::kKeyFactors) keys_.LoadScales(run_, key_scales_);
      if constexpr (Config::kValueFactors) Values(0).LoadScales(run_, value_scales_);
      if (ExpandsKeys()) keys_.CopyCodes(run_);
    }
    CommitCopies();
    return exists;
  }

  __device__ __forceinline__ void FeedKeys(uint32_t index) {
    typename KeyExpander::Scales multipliers{};
    if constexpr (Config::kKeyFactors)
      multipliers = keys_.Split(key_scales_, Label(index).factors[PoolLayout::kKeys],
                                Config::kKeyFeed == Feed::kFloat8);
    if (OnDuty(index)) {
      const auto step = cursor_.step();
      if (Lane() == 0) Label(index).step = step;
      __syncwarp();
    }
    Fill<1>(ExpandsKeys(), keys_, multipliers, index, PoolLayout::kKeys, shared_.keys, shared_.key_barriers);
  }

  __device__ __forceinline__ void FeedValues(uint32_t index,
                                             const typename ValueExpander::Scales& multipliers) {
    Fill<Config::kRawValueStages>(ExpandsValues(), Values(index), multipliers, index, PoolLayout::kValues,
                                  shared_.values, shared_.value_barriers);
  }

  // `kLaterCopies` groups of copies were started after that of these codes.
  template <int kLaterCopies, class Expander, class Buffers>
  __device__ __forceinline__ void Fill(bool expands, const Expander& expander,
                                       const typename Expander::Scales& multipliers, uint32_t index,
                                       int plane, Buffers& buffers,
                                       RingBarriers<Buffers::kStages>& barriers) {
    if (expands) {
      AwaitCopies<kLaterCopies>();
      __syncwarp();
      expander.Convert(multipliers, buffers[index], [&] { barriers.AwaitEmpty(index); });
      return barriers.Publish(index);
    }
    barriers.AwaitEmpty(index);
    if (OnDuty(index)) {
      const auto step = Label(index).step;
      AcquireShortMaps(params_, step, plane);
      Copy(params_, step, index, plane, 0, buffers, barriers);
    } else {
      barriers.Arrive(index);
    }
  }

  const AttendParams& params_;
  typename Config::Shared& shared_;
  const uint32_t warp_ = Uniform(Warp());
  StepCursor<Config::kStepTiles> cursor_;
  const KeyExpander keys_;

  // Of the cursor's step.
  TokenRun run_;
  typename KeyExpander::Scales key_scales_;
  typename ValueExpander::Scales value_scales_;
};

// The producer is the slowest part of its kernel, so the usual caches get a copy that tests no types.
template <class Config>
__device__ __forceinline__ void ProduceByExpanding(const AttendParams& params,
                                                   typename Config::Shared& shared) {
  const PoolShape& shape = params.pool.shape;
  using Usual = std::conditional_t<Config::kKeyFeed == Feed::kFloat8, Types<DType::kScaledFloat8>,
                                   Types<DType::kQ8, DType::kScaledFloat8, DType::kQ4>>;
  if constexpr (Config::kKeyFactors && Config::kValueFactors) {
    if (shape.key_dtype == shape.value_dtype)
      return Usual::Choose(shape.key_dtype, [&](auto dtype) {
        ExpandingProducer<Config, Types<dtype>>(params, shared).Run();
      });
  }
  ExpandingProducer<Config, Types<DType::kFloat16, DType::kQ8, DType::kScaledFloat8, DType::kQ4>>(params,
                                                                                                  shared)
      .Run();
}

}  // namespace shardattn::cuda::hopper
