// Paged attention for many query rows, on wgmma. docs/kernels.md has its roofline and schedule.
//
// Warpgroup 0 fills rings of keys and values. Each of the others attends 64 of a block's rows; they take
// turns on the tensor cores, so that one's softmax runs under the other's products.
#pragma once

#include "kernels/cuda/catalog.h"
#include "kernels/cuda/hopper/output.cuh"
#include "kernels/cuda/hopper/prefill_producer.cuh"

namespace shardattn::cuda::hopper {

template <class Config>
class PrefillConsumer {
 public:
  __device__ __forceinline__ PrefillConsumer(const AttendParams& params, typename Config::Shared& shared,
                                             int rank)
      : params_(params),
        shared_(shared),
        rank_(rank),
        cursor_(params),
        queries_(params, shared.queries[rank], rank * kGroupRows) {}

  __device__ __forceinline__ void Run() {
    if (rank_ == Config::kConsumers - 1) PassTurn();
    AwaitPreviousKernel();
    queries_.Start(cursor_.item());
    float2 query_factors = queries_.Finish(kGroupBarriers + rank_);
    shared_.key_barriers.AwaitFull(index_);
    Score();
    AwaitProducts<0>(scores_);
    while (true) {
      last_item_ = cursor_.last();
      query_factors = AttendItem(query_factors);
      if (last_item_) return;
      cursor_.NextItem();
    }
  }

 private:
  static constexpr int kTurnBarriers = 1;
  static constexpr int kGroupBarriers = kTurnBarriers + Config::kConsumers;

  // Values are added in halves, so that the first half of the next weights can be written sooner.
  static constexpr int kParts = Config::kTight ? 1 : 2;

  using RowSoftmax = Softmax<Config::kStepTiles>;
  using Terms = typename RowSoftmax::Terms;
  using RowOutput = Output<Config::kValueDim, Config::kStepTiles>;

  // The item's first scores are there, and so are the next item's on return. Both have factors from
  // Queries::Finish().
  __device__ __forceinline__ float2 AttendItem(float2 query_factors) {
    const int steps = StepsOf<Config::kStepTiles>(cursor_.tiles());
    RowSoftmax softmax(params_, cursor_, rank_ * kGroupRows, query_factors, queries_.MayOverflow());
    RowOutput output(params_);
    AttendSteps(softmax, output, steps);
    shared_.value_barriers.AwaitFull(index_ - 1);
    AddValues(output);
    // After the last item these scores are of nothing, but a product that may not start would stall the
    // others.
    query_factors = queries_.Finish(kGroupBarriers + rank_);
    if (!last_item_) shared_.key_barriers.AwaitFull(index_);
    Score();
    AwaitValues<1>(output);
    output.Store(cursor_, {rank_ * kGroupRows, 0}, softmax.levels(), softmax.RowSums(),
                 [](uint32_t largest, int) { return largest; });
    AwaitProducts<0>(scores_);
    return query_factors;
  }

  // From the item's first products to its last weights.
  __device__ __forceinline__ void AttendSteps(RowSoftmax& softmax, RowOutput& output, int steps) {
    TakeFactors(softmax, label().OwnQuarter());
    Terms terms = softmax.Read(label().step.masked != 0);
    Prepare(softmax, terms, steps == 1);
    softmax.template Add<Config::kValueType>(scores_, terms, label().value_factors(), nullptr, weights_,
                                             [](float2) {});
#pragma unroll 1
    for (int step = 0;;) {
      // Most steps stay in this loop, which is short because every jump costs a lone warp dearly.
#pragma unroll 1
      do {
        ++index_;
        if (++step == steps) return;
        terms = Advance(softmax, output, step + 1 == steps);
        if (RowOutput::MayPromote(step) | !softmax.MayKeepLevels()) {
          if constexpr (!Config::kTight) AwaitValues<0>(output);
          break;
        }
      } while (softmax.template TryAdd<Config::kValueType>(
          scores_, terms, nullptr, weights_, [&](int eighth) { AwaitWeights(output, eighth); }));
      softmax.template Add<Config::kValueType>(scores_, terms, label().value_factors(), nullptr, weights_,
                                               [&](float2 decay) { output.Rescale(decay); });
      output.Promote(softmax.levels(), step);
    }
  }

  // Computes and prepares the scores of a step, and adds the values of the one before.
  __device__ __forceinline__ Terms Advance(RowSoftmax& softmax, RowOutput& output, bool last_step) {
    const bool has_values = shared_.value_barriers.IsFull(index_ - 1);
    shared_.key_barriers.AwaitFull(index_);
    const bool masked = label().step.masked != 0;
    const uint32_t quarter = label().OwnQuarter();
    Meet(kTurnBarriers + rank_, 2);
    Score();
    if (!has_values) shared_.value_barriers.AwaitFull(index_ - 1);
    AddValues(output, kParts);
    PassTurn();
    if (Config::kExpands && __any_sync(kAllLanes, quarter != quarter_)) TakeFactors(softmax, quarter);
    Terms terms = softmax.Read(masked);
    constexpr int kPending = Config::kTight ? 0 : kParts;
    AwaitProducts<kPending>(scores_);
    if constexpr (kPending == 0) AwaitValues<0>(output);
    Prepare(softmax, terms, last_step);
    return terms;
  }

  __device__ __forceinline__ void TakeFactors(RowSoftmax& softmax, uint32_t quarter) {
    softmax.TakeFactors(label().key_factors(), label().value_factors());
    quarter_ = quarter;
  }

  // Waits until an eighth of the weights is no longer being read.
  __device__ __forceinline__ void AwaitWeights(RowOutput& output, int eighth) {
    if constexpr (Config::kTight) return;
    if (eighth == 0) AwaitProducts<1>();
    if (eighth != Config::kTokens / 16) return;
    KeepOrder();
    AwaitValues<0>(output);
  }

  __device__ __forceinline__ const auto& label() const { return shared_.labels[index_ % kLabels]; }

  __device__ __forceinline__ void PassTurn() const {
    Signal(kTurnBarriers + (rank_ + 1 == Config::kConsumers ? 0 : rank_ + 1));
  }

  __device__ __forceinline__ void Score() {
    StartScores<Config::kKeyType, Config::kTokens, Config::kKeyPanels>(
        scores_, Recomputed(shared_.queries[rank_], index_), shared_.keys[index_], /*add=*/false);
  }

  // Once the step's products are there.
  __device__ __forceinline__ void Prepare(const RowSoftmax& softmax, Terms& terms, bool last_step) {
    shared_.key_barriers.Release(index_);
    if (!last_step & !terms.masked & softmax.IsUsual()) return;
    if (last_step && !last_item_) queries_.Start(cursor_.next_item());
    softmax.Prepare(scores_, terms, label().step, label().key_factors(), label().value_factors());
  }

  // Those of the step before.
  __device__ __forceinline__ void AddValues(RowOutput& output, int parts = 1) {
    StartValues<Config::kValueType, Config::kTokens, Config::kValueDim>(output.sums(), weights_,
                                                                        shared_.values[index_ - 1], parts);
  }

  template <int kPending>
  __device__ __forceinline__ void AwaitValues(RowOutput& output) {
    AwaitProducts<kPending>(output.sums());
    shared_.value_barriers.Release(index_ - 1);
  }

  const AttendParams& params_;
  typename Config::Shared& shared_;
  const int rank_;
  ItemCursor cursor_;
  const typename Config::GroupQueries queries_;
  uint32_t index_ = 0;  // Of the step, among all the worker's.
  uint32_t quarter_;    // Label::OwnQuarter() of the factors that the softmax has.
  bool last_item_;      // Asking the cursor takes a shuffle.
  Sums<Config::kTokens> scores_;
  Pairs<Config::kTokens> weights_;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1) Prefill(const __grid_constant__ AttendParams params) {
  auto& shared = DynamicShared<typename Config::Shared>();
  if (threadIdx.x == 0) {
    shared.key_barriers.Init(Config::kExpands ? kGroupWarps : 1, Config::kConsumers * kGroupWarps);
    shared.value_barriers.Init(Config::kExpands ? kGroupWarps : 1, Config::kConsumers * kGroupWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  AllowNextKernel();
  if (Group() == 0) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if constexpr (Config::kExpands) {
      ProduceByExpanding<Config>(params, shared);
    } else {
      ProduceByTma<Config>(params, shared);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    PrefillConsumer<Config>(params, shared, Group() - 1).Run();
  }
}

template <Feed kKeys, Feed kValues, int kKeyDim, int kValueDim>
AttendKernel DescribePrefill() {
  using Config = PrefillConfig<kKeys, kValues, kKeyDim, kValueDim>;
  static_assert(sizeof(typename Config::Shared) <= kMaxSharedBytes);
  static_assert(Config::kConsumers * kGroupThreads * (Config::kValueDim / 2 + 4) <= kTotalsPerWorker);
  return {.function = Prefill<Config>,
          .threads = Config::kThreads,
          .shared_bytes = sizeof(typename Config::Shared),
          .block_rows = Config::kConsumers * kGroupRows,
          .step_tiles = Config::kStepTiles,
          .min_share = 2,
          .item_cost = 2,
          .join_cost = 6 / Config::kStepTiles};
}

// For the rarer pairs of feeds.
template <Feed kKeys, Feed kValues>
AttendKernel ChooseWidePrefill(const PoolShape& shape) {
  return std::max(shape.head_dim, shape.value_dim) <= 128 ? DescribePrefill<kKeys, kValues, 128, 128>()
                                                          : DescribePrefill<kKeys, kValues, 256, 256>();
}

template <Feed kFeed>
AttendKernel ChoosePrefill(const PoolShape& shape) {
  const auto fits = [&](int key_dim, int value_dim) {
    return shape.head_dim <= key_dim && shape.value_dim <= value_dim;
  };
  if (fits(64, 64)) return DescribePrefill<kFeed, kFeed, 64, 64>();
  if (fits(128, 128)) return DescribePrefill<kFeed, kFeed, 128, 128>();
  if (fits(192, 128)) return DescribePrefill<kFeed, kFeed, 192, 128>();
  return DescribePrefill<kFeed, kFeed, 256, 256>();
}

}  // namespace shardattn::cuda::hopper
