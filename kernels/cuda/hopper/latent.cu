// Attention over a latent cache (MLA), on wgmma. docs/kernels.md has its roofline and schedule.
//
// A tile is loaded once and serves as keys and as values. 64 rows of 512 sums are too many for one warpgroup,
// so the leader computes the weights and adds the low half of the channels, and the follower the high half.
#include "kernels/cuda/catalog.h"
#include "kernels/cuda/hopper/latent_expand.cuh"
#include "kernels/cuda/hopper/output.cuh"
#include "kernels/cuda/hopper/queries.cuh"

namespace shardattn::cuda::hopper {
namespace {

// The warpgroups are the producer, the leader, the follower and, for an fp8 latent, the expander.
constexpr int Threads(bool float8) { return (float8 ? 4 : 3) * kGroupThreads; }

constexpr int kHalfDim = kMaxLatentDim / 2;
constexpr int kHalfPanels = kHalfDim / kPanelChannels;
constexpr int kStages = 2;

enum Barrier : uint8_t {
  kQueriesReady = 1,
  kMailPosted,
  kMailTaken,
  kScoresStarted,
  kLargestPosted,
  kBarriers
};

__device__ __forceinline__ uint32_t Rank() { return threadIdx.x % kGroupThreads; }

using HalfOutput = Output<kHalfDim, 1>;

struct Shared {
  RingBuffers<kHalfPanels, 1, kStages> halves[2];
  RingBuffers<1, 1, kStages> rope;
  std::byte queries[2 * kHalfPanels + 1][kGroupRows * kPanelRowBytes];

  // From each of the leader's lanes to the follower's of the same rank: a step's weights, or at the end its
  // sums.
  uint4 mail[kPageTokens / 16][kGroupThreads];
  float2 levels[kGroupThreads / 4];
  uint32_t largest[2][kGroupRows];

  Step<1> steps[kLabels];
  LatentScales scales[kLabels];
  RunRing runs;
  RingBarriers<kStages> half_barriers[2];
  RingBarriers<kStages> rope_barriers;
  PairBarriers<kBarriers> pair;
};
static_assert(sizeof(Shared) <= kMaxSharedBytes &&
              2 * kGroupThreads * (kHalfDim / 2 + 4) <= kTotalsPerWorker);

// One warp for each ring, so that none waits for another's buffers.
template <bool kFloat8>
__device__ __forceinline__ void Produce(const AttendParams& params, Shared& shared) {
  const uint32_t warp = Uniform(Warp());
  if (warp > (kFloat8 ? 1 : 2)) return;
  const int plane = warp == 0 ? PoolLayout::kKeys : PoolLayout::kValues;
  if (!kFloat8 || warp == 0) AcquireMap(params, plane);
  StepCursor<1> cursor(params);
  uint32_t index = 0;
  for (; cursor.Next(); ++index) {
    if (kFloat8 && warp == 1) {
      shared.runs.Post(cursor.Quarter(SeldomThread() % kGroupWarps), index);
      cursor.Prefetch();
      continue;
    }
    const Step<1> step = cursor.step();
    AcquireShortMaps(params, step, plane);
    if (index == 0) AwaitPreviousKernel();
    if (kFloat8 || warp == 0) {
      shared.rope_barriers.AwaitEmpty(index);
      if (Lane() == 0) shared.steps[index % kLabels] = step;
      Copy(params, step, index, PoolLayout::kKeys, 0, shared.rope, shared.rope_barriers);
    } else {
      const uint32_t half = warp - 1;
      shared.half_barriers[half].AwaitEmpty(index);
      Copy(params, step, index, PoolLayout::kValues, half * kHalfPanels, shared.halves[half],
           shared.half_barriers[half]);
    }
  }
  if (kFloat8 && warp == 1) shared.runs.Post({}, index);
}

template <DType kOperand>
__device__ __forceinline__ void Expand(const AttendParams& params, Shared& shared) {
  AwaitPreviousKernel();
  LatentExpander<kOperand, kHalfPanels> expander(params.pool.layout.planes[PoolLayout::kValues],
                                                 shared.runs.Take(0));
  bool more = true;
#pragma unroll 1
  for (uint32_t turn = 0; more; ++turn) {
    const uint32_t index = turn / 2;
    const uint32_t half = turn % 2;
    if (half == 0) {
      expander.MoveToSecondHalf();
    } else {
      const TokenRun next = shared.runs.Take(index + 1);
      expander.MoveTo(next);
      more = __any_sync(kAllLanes, next.head != nullptr);
    }
    shared.half_barriers[half].AwaitEmpty(index);
    expander.Convert(shared.halves[half][index]);
    if (half == 0) shared.scales[index % kLabels].Write<kOperand>(expander.scale());
    shared.half_barriers[half].Publish(index);
  }
}

// No instruction may need more registers than a thread starts with.
template <DType kOperand, bool kFloat8>
__device__ __forceinline__ void StartHalf(HalfOutput& output, const Pairs<kPageTokens>& weights,
                                          const std::byte* values) {
  StartValues<kOperand, kPageTokens, kHalfDim, kFloat8 ? kHalfDim / 2 : kHalfDim>(output.sums(), weights,
                                                                                  values);
}

__device__ __forceinline__ void StoreHalf(Shared& shared, int half, HalfOutput& output,
                                          const ItemCursor& cursor, const Levels& levels, float2 row_sums) {
  output.Store(cursor, {0, half * kHalfDim}, levels, row_sums, [&](uint32_t largest, int row) {
    if (Lane() % 4 < 2) shared.largest[half][row] = largest;
    shared.pair.Meet(kLargestPosted);
    return max(largest, shared.largest[1 - half][row]);
  });
}

template <DType kOperand, bool kFloat8>
class Leader {
 public:
  __device__ __forceinline__ Leader(const AttendParams& params, Shared& shared)
      : params_(params), shared_(shared), cursor_(params), queries_(params, shared.queries[0], 0) {}

  __device__ __forceinline__ void Run() {
    AwaitPreviousKernel();
    queries_.Start(cursor_.item());
    while (true) {
      AttendItem();
      if (cursor_.last()) return;
      cursor_.NextItem();
    }
  }

 private:
  __device__ __forceinline__ void AttendItem() {
    Softmax<1> softmax(params_, cursor_, 0, queries_.Finish(kQueriesReady), /*wary=*/true);
    HalfOutput output(params_);
    const int steps = StepsOf<1>(cursor_.tiles());
    Weigh</*kFirst=*/true>(softmax, output);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      AddValues(output);
      Weigh</*kFirst=*/false>(softmax, output);
      output.Promote(softmax.levels(), step);
    }
    AddValues(output);
    if (!cursor_.last()) queries_.Start(cursor_.next_item());
    const float2 row_sums = softmax.RowSums();
    shared_.pair.Meet(kMailTaken);
    reinterpret_cast<float2&>(shared_.mail[0][Rank()]) = row_sums;
    shared_.pair.Signal(kMailPosted);
    AwaitValues<0>(output);
    StoreHalf(shared_, 0, output, cursor_, softmax.levels(), row_sums);
  }

  __device__ __forceinline__ void AddValues(HalfOutput& output) {
    StartHalf<kOperand, kFloat8>(output, weights_, shared_.halves[0][index_++]);
  }

  template <int kPending>
  __device__ __forceinline__ void AwaitValues(HalfOutput& output) {
    AwaitProducts<kPending>(output.sums());
    shared_.half_barriers[0].Release(index_ - 1);
  }

  // Computes and posts a step's weights. Unless it is an item's first, the values of the one before are being
  // added.
  template <bool kFirst>
  __device__ __forceinline__ void Weigh(Softmax<1>& softmax, HalfOutput& output) {
    // An fp8 latent's scale does not apply to the other channels, so they are summed apart.
    Sums<kPageTokens> scores;
    Sums<kPageTokens> rope;
    shared_.rope_barriers.AwaitFull(index_);
    StartScores<kOperand, kPageTokens, 1>(kFloat8 ? rope : scores, shared_.queries[2 * kHalfPanels],
                                          shared_.rope[index_], /*add=*/false);
    if constexpr (!kFirst) AwaitValues<1>(output);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shared_.half_barriers[half].AwaitFull(index_);
      const std::byte* queries = Recomputed(shared_.queries[half * kHalfPanels], index_);
      StartScores<kOperand, kPageTokens, kHalfPanels>(scores, queries, shared_.halves[half][index_],
                                                      !kFloat8 || half > 0);
    }
    if constexpr (!kFirst) Signal(kScoresStarted);
    const Step<1>& label = shared_.steps[index_ % kLabels];
    const LatentScales& scales = shared_.scales[index_ % kLabels];
    const auto factors = FactorsIf<kFloat8>(scales);
    const auto gains = FactorsIf<(kFloat8 && kOperand == DType::kBFloat16)>(scales);
    softmax.TakeFactors(nullptr, factors);
    auto terms = softmax.Read(label.masked != 0);
    shared_.pair.Meet(kMailTaken);
    AwaitProducts<0>(scores);
    shared_.rope_barriers.Release(index_);

    if constexpr (kFloat8) {
      Pin(rope);
      ForEach(scores, [&](float& score, int eighth, int which, int column) {
        score = fmaf(score, scales.Of(eighth, column), rope[eighth][which][column]);
      });
    }
    softmax.Prepare(scores, terms, label, nullptr, factors);
    if (kFirst || !softmax.MayKeepLevels() ||
        !softmax.TryAdd<kOperand>(scores, terms, gains, weights_, [](int) {}))
      softmax.Add<kOperand>(scores, terms, factors, gains, weights_, [&](float2 decay) {
        if (!kFirst) output.Rescale(decay);
      });
#pragma unroll
    for (int i = 0; i < kPageTokens / 16; ++i)
      shared_.mail[i][Rank()] = {weights_[2 * i][0], weights_[2 * i][1], weights_[2 * i + 1][0],
                                 weights_[2 * i + 1][1]};
    if (Lane() % 4 == 0) shared_.levels[Rank() / 4] = softmax.levels().rows;
    shared_.pair.Signal(kMailPosted);
  }

  const AttendParams& params_;
  Shared& shared_;
  ItemCursor cursor_;
  const Queries<kOperand, 2 * kHalfPanels + 1, /*kLatent=*/true> queries_;
  uint32_t index_ = 0;  // Of the step, among all the worker's.
  Pairs<kPageTokens> weights_;
};

template <DType kOperand, bool kFloat8>
__device__ __forceinline__ void Follow(const AttendParams& params, Shared& shared) {
  ItemCursor cursor(params);
  AwaitPreviousKernel();
  for (uint32_t index = 0;; cursor.NextItem()) {
    Levels levels;
    HalfOutput output(params);
    shared.pair.Signal(kMailTaken);
#pragma unroll 1
    for (int step = 0; step < StepsOf<1>(cursor.tiles()); ++step, ++index) {
      Pairs<kPageTokens> weights;
      shared.pair.Meet(kMailPosted);
#pragma unroll
      for (int i = 0; i < kPageTokens / 16; ++i) {
        const uint4 four = shared.mail[i][Rank()];
        weights[2 * i][0] = four.x, weights[2 * i][1] = four.y, weights[2 * i + 1][0] = four.z,
                    weights[2 * i + 1][1] = four.w;
      }
      const float2 decay = levels.RaiseTo(shared.levels[Rank() / 4]);
      shared.pair.Signal(kMailTaken);
      if (step > 0 && __any_sync(kAllLanes, decay.x != 1 || decay.y != 1)) output.Rescale(decay);
      if (step > 0) output.Promote(levels, step);
      // These values are added while the leader is at the next step's softmax, when the tensor cores would
      // idle.
      if (step + 1 < cursor.tiles()) Meet(kScoresStarted, 2);
      shared.half_barriers[1].AwaitFull(index);
      StartHalf<kOperand, kFloat8>(output, weights, shared.halves[1][index]);
      AwaitProducts<0>(output.sums());
      shared.half_barriers[1].Release(index);
    }
    shared.pair.Meet(kMailPosted);
    StoreHalf(shared, 1, output, cursor, levels, reinterpret_cast<const float2&>(shared.mail[0][Rank()]));
    if (cursor.last()) return;
  }
}

template <DType kOperand, bool kFloat8>
__global__ void __launch_bounds__(Threads(kFloat8), 1)
    AttendLatent(const __grid_constant__ AttendParams params) {
  auto& shared = DynamicShared<Shared>();
  if (threadIdx.x == 0) {
    for (auto& barriers : shared.half_barriers) barriers.Init(kFloat8 ? kGroupWarps : 1, kGroupWarps);
    shared.rope_barriers.Init(1, kGroupWarps);
    shared.pair.Init();
    if constexpr (kFloat8) shared.runs.Init();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  AllowNextKernel();
  if (Group() == 0) {
    cutlass::arch::warpgroup_reg_dealloc<kFloat8 ? 24 : 80>();
    Produce<kFloat8>(params, shared);
  } else if (Group() == 1) {
    cutlass::arch::warpgroup_reg_alloc<240>();
    Leader<kOperand, kFloat8>(params, shared).Run();
  } else if (!kFloat8 || Group() == 2) {
    cutlass::arch::warpgroup_reg_alloc<kFloat8 ? 176 : 184>();
    Follow<kOperand, kFloat8>(params, shared);
  } else if constexpr (kFloat8) {
    cutlass::arch::warpgroup_reg_dealloc<72>();
    Expand<kOperand>(params, shared);
  }
}

template <DType kOperand>
auto* KernelFor(const PoolShape& shape) {
  return IsHalf(shape.value_dtype) ? AttendLatent<kOperand, false> : AttendLatent<kOperand, true>;
}

}  // namespace

AttendKernel Latent(const PoolShape& shape) {
  return {.function = shape.dtype == DType::kBFloat16 ? KernelFor<DType::kBFloat16>(shape)
                                                      : KernelFor<DType::kFloat16>(shape),
          .threads = Threads(!IsHalf(shape.value_dtype)),
          .shared_bytes = sizeof(Shared),
          .block_rows = kGroupRows,
          .step_tiles = 1,
          .min_share = 2,
          .item_cost = 4,
          .join_cost = 6};
}

}  // namespace shardattn::cuda::hopper
