// The running softmax of a lane's two rows, in units of log2.
#pragma once

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/hopper/mma.cuh"
#include "kernels/cuda/hopper/steps.cuh"
#include "kernels/score.h"

namespace shardattn::cuda::hopper {

// A row's highest weight is this many powers of two high, so that float16 loses none that count, and still
// has room for a later one that is 30 times higher.
inline constexpr float kLift = 11;

// The hardware's. Measured over all inputs on an H100, its relative error is at most 1.2e-5.
struct FastTanh {
  __device__ __forceinline__ float operator()(float x) const {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

// Calls visit(score, eighth, which row, which column).
template <int kEighths, class Visit>
__device__ __forceinline__ void ForEach(float (&sums)[kEighths][2][2], Visit visit) {
#pragma unroll
  for (int i = 0; i < 4 * kEighths; ++i) visit(sums[i / 4][i / 2 % 2][i % 2], i / 4, i / 2 % 2, i % 2);
}

// Weights, and so sums of values, are relative to 2^level.
struct Levels {
  // Returns the factors for what has been summed so far.
  __device__ __forceinline__ float2 RaiseTo(float2 to) {
    const float2 decay{Exp2(rows.x - ZeroIfEmpty(to.x)), Exp2(rows.y - ZeroIfEmpty(to.y))};
    rows = to;
    return decay;
  }

  float2 rows{kEmpty, kEmpty};
};

// Once a row has seen some keys, a score far above all of theirs is rare. So the usual step keeps the levels,
// which spares it the search for the highest score and the rescaling, and only checks that its weights stayed
// small. A value's factor joins its score, so that probability times factor is what has to fit 16 bits.
//
// A step is TakeFactors() if they have changed, Read(), Prepare() unless it is usual, then TryAdd() or Add().
// `keys`, `values` and `gains` point to Factors, or are nullptr. Gains are values' factors that simply
// multiply the weights.
template <int kStepTiles>
class Softmax {
 public:
  static constexpr int kTokens = kStepTiles * kPageTokens;

  // The warpgroup's rows start at `first_row` of the block. `query_factors` are from Queries::Finish().
  // Unless `wary`, no product is infinite.
  __device__ __forceinline__ Softmax(const AttendParams& params, const ItemCursor& cursor, int first_row,
                                     float2 query_factors, bool wary)
      : params_(params), cursor_(cursor), first_row_(first_row) {
    const RowBlock block = cursor_.item().block;
    scales_[0] = RuleOf(block, 0).scale * query_factors.x;
    scales_[1] = RuleOf(block, 1).scale * query_factors.y;
    const CallIo& call = params.calls[block.call];
    const bool ruled = call.ModifiesScores() | !(scales_[0] > 0) | !(scales_[1] > 0);
    cares_ = Uniform(kUnsettled | (wary ? kWary : 0) | (__any_sync(kAllLanes, ruled) ? kRuled : 0) |
                     (call.alibi ? kBiased : 0));
  }

  __device__ __forceinline__ const Levels& levels() const { return levels_; }
  __device__ __forceinline__ float2 RowSums() const {
    return {ReduceLanes<1, 4>(sums_[0], Sum()), ReduceLanes<1, 4>(sums_[1], Sum())};
  }

  // A step's exponents are score · slope + shift − level.
  struct Terms {
    float slopes[2];  // NaN if the keys' factors differ.
    float shift;
    float share;  // Of a weight in the softmax's denominator.
    bool masked;
  };

  // They hold for the later steps too, until it is called again.
  template <class Keys, class Values>
  __device__ __forceinline__ void TakeFactors(Keys keys, Values values) {
    cares_ &= ~(kUnevenKeys | kUnevenValues);
    if constexpr (kHas<Keys>) {
      key_factor_ = keys->Common();
      if (__any_sync(kAllLanes, isnan(key_factor_))) cares_ |= kUnevenKeys;
    }
    if constexpr (kHas<Values>) {
      const float factor = values->Common();
      shift_ = __log2f(factor);
      share_ = __fdividef(1, factor);
      if (__any_sync(kAllLanes, isnan(factor))) cares_ |= kUnevenValues;
    }
  }

  __device__ __forceinline__ Terms Read(bool masked) const {
    return {.slopes = {scales_[0] * key_factor_, scales_[1] * key_factor_},
            .shift = shift_,
            .share = share_,
            .masked = masked};
  }

  // Whether an unmasked step needs no Prepare(), and MayKeepLevels().
  __device__ __forceinline__ bool IsUsual() const { return cares_ == 0; }

  // Applies the mask, and whatever else the terms cannot express.
  template <class Keys, class Values>
  __device__ __forceinline__ void Prepare(Sums<kTokens>& scores, Terms& terms, const Step<kStepTiles>& step,
                                          Keys keys, Values values) const {
    // An infinite score would pass for a masked key, which is harmless only beside finite ones.
    const float steepest = (cares_ & kUnsettled) != 0 ? 1 : FLT_MAX;
    bool linear = (cares_ & (kRuled | kUnevenValues)) == 0;
    for (const float slope : terms.slopes) linear &= (slope > 0) & (slope <= steepest);
    if ((cares_ & (kRuled | kWary)) == kWary) linear &= !Overflowed(scores);
    if (!__all_sync(kAllLanes, linear)) ApplyRules(scores, terms, step, keys, values);
    if (terms.masked) ApplyMask(scores, step);
  }

  __device__ __forceinline__ bool MayKeepLevels() const {
    return (cares_ & (kUnsettled | kBiased | kUnevenValues)) == 0;
  }

  // Only if MayKeepLevels(). Fails if the weights come out too large. It calls await_eighth(i) before it
  // writes eighth i of them.
  template <DType kOperand, class Gains, class Await>
  __device__ __forceinline__ bool TryAdd(const Sums<kTokens>& scores, const Terms& terms, Gains gains,
                                         Pairs<kTokens>& weights, Await await_eighth) {
    const float offsets[2] = {terms.shift - levels_.rows.x, terms.shift - levels_.rows.y};
    const float2 sums = Exponentiate<kOperand>(
        scores, gains, weights,
        [&](float score, int which) { return fmaf(score, terms.slopes[which], offsets[which]); },
        [](int, int) { return 1.0F; }, await_eighth);
    if (__any_sync(kAllLanes, fmaxf(sums.x, sums.y) > kMaxSum)) return false;
    Count(sums, terms.share);
    return true;
  }

  // Any step. If levels rise, it calls rescale() with the factors for the rows' earlier values.
  template <DType kOperand, class Values, class Gains, class Rescale>
  __device__ __forceinline__ void Add(Sums<kTokens>& scores, const Terms& terms, Values values, Gains gains,
                                      Pairs<kTokens>& weights, Rescale rescale) {
    ForEach(scores, [&](float& score, int, int which, int) {
      score = fmaf(score, terms.slopes[which], terms.shift);
    });
    const float2 before = levels_.rows;
    const float2 decay =
        levels_.RaiseTo({Raised(before.x, Highest<0>(scores)), Raised(before.y, Highest<1>(scores))});
    sums_[0] *= decay.x;
    sums_[1] *= decay.y;
    if (__any_sync(kAllLanes,
                   ((decay.x != 1) & (before.x != kEmpty)) | ((decay.y != 1) & (before.y != kEmpty))))
      rescale(decay);
    const bool fine = (fabsf(levels_.rows.x) < kFineLevel) & (fabsf(levels_.rows.y) < kFineLevel);
    cares_ = __all_sync(kAllLanes, fine) ? cares_ & ~kUnsettled : cares_ | kUnsettled;

    const float levels[2] = {ZeroIfEmpty(levels_.rows.x), ZeroIfEmpty(levels_.rows.y)};
    const auto exponent = [&](float score, int which) { return score - levels[which]; };
    if (!kHas<Values> || (cares_ & kUnevenValues) == 0) {
      Count(Exponentiate<kOperand>(
                scores, gains, weights, exponent, [](int, int) { return 1.0F; }, [](int) {}),
            terms.share);
    } else if constexpr (kHas<Values>) {
      // A masked token's factor may be NaN, which fmaxf() drops.
      const auto share = [&](int eighth, int column) {
        return __fdividef(1, fmaxf(values->Of(eighth, column), 0x1p-100F));
      };
      Count(Exponentiate<kOperand>(scores, gains, weights, exponent, share, [](int) {}), 1);
    }
  }

 private:
  // Why a warp's steps may not be usual.
  static constexpr uint32_t kWary = 1;
  static constexpr uint32_t kRuled = 2;          // Scores are more than products times a positive scale.
  static constexpr uint32_t kBiased = 4;         // By ALiBi, so that they keep rising.
  static constexpr uint32_t kUnsettled = 8;      // A level is empty, or not fine.
  static constexpr uint32_t kUnevenKeys = 16;    // Their factors differ from token to token.
  static constexpr uint32_t kUnevenValues = 32;  // Then the terms' `shift` and `share` are void.

  // A larger level is too coarse for a fused multiply-add to cancel it.
  static constexpr float kFineLevel = 0x1p20F;

  // Of a lane's weights in one row and step. 32 equal ones reach 2^16; one that made up all of it would
  // saturate in float16, but by no more than two roundings.
  static constexpr float kMaxSum = 0x1p16F + 32;

  // A level stays while no exponent is this much above kLift.
  static constexpr float kSlack = 4;

  template <class FactorsOrNull>
  static constexpr bool kHas = !std::is_null_pointer_v<FactorsOrNull>;

  // Returns the sums of the lane's weights, each times share(eighth, column), for each row.
  template <DType kOperand, class Gains, class Exponent, class Share, class Await>
  static __device__ __forceinline__ float2 Exponentiate(const Sums<kTokens>& scores, Gains gains,
                                                        Pairs<kTokens>& weights, Exponent exponent,
                                                        Share share, Await await_eighth) {
    float sums[2];
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int which = i % 2;
      float pair[2];
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        pair[column] = Exp2(exponent(scores[i / 2][which][column], which));
        const float part = pair[column] * share(i / 2, column);
        sums[which] = i < 2 && column == 0 ? part : sums[which] + part;
        if constexpr (kHas<Gains>) pair[column] *= gains->Gain(i / 2, column);
      }
      if (which == 0) await_eighth(i / 2);
      weights[i / 2][which] = PackPair<kOperand>(pair[0], pair[1]);
    }
    return {sums[0], sums[1]};
  }

  __device__ __forceinline__ void Count(float2 sums, float share) {
    sums_[0] = fmaf(sums.x, share, sums_[0]);
    sums_[1] = fmaf(sums.y, share, sums_[1]);
  }

  static __device__ __forceinline__ float Raised(float level, float highest) {
    const float lowered = fabsf(highest) < kFineLevel ? highest - kLift : highest;
    return lowered > level + kSlack ? lowered : level;
  }

  template <int kWhich>
  static __device__ __forceinline__ float Highest(const Sums<kTokens>& scores) {
    float tops[4];
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i)
      tops[i % 4] = i < 4 ? scores[i / 2][kWhich][i % 2] : fmaxf(tops[i % 4], scores[i / 2][kWhich][i % 2]);
    return ReduceLanes<1, 4>(fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])), Max());
  }

  // A product of -inf would pass for a masked key. As an integer it is the greatest, but for NaNs.
  static __device__ __forceinline__ bool Overflowed(const Sums<kTokens>& scores) {
    uint32_t lowest[4] = {};
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i)
      lowest[i % 4] = __vimax3_u32(lowest[i % 4], __float_as_uint(scores[i / 2][i % 2][0]),
                                   __float_as_uint(scores[i / 2][i % 2][1]));
    return max(__vimax3_u32(lowest[0], lowest[1], lowest[2]), lowest[3]) >= __float_as_uint(kEmpty);
  }

  // Sets the scores of hidden keys to -inf. Lane l works out what the warp's row l % 16 sees of tile l / 16.
  __device__ __forceinline__ void ApplyMask(Sums<kTokens>& scores, const Step<kStepTiles>& step) const {
    const WorkItem item = cursor_.item();
    const uint32_t thread = SeldomThread();
    const int index = thread / 16 % kStepTiles;
    const int row = min(static_cast<int>(first_row_ + thread / kWarpLanes % kGroupWarps * 16 + thread % 16),
                        item.block.rows - 1);
    const uint64_t visible = item.VisibleSlots(row, step.tiles[index], params_.heads, params_.mask,
                                               params_.calls[item.block.call]);
    const uint64_t own = index < step.count ? visible >> step.tiles[index].slots().begin : 0;

    // Byte e has the lane's columns of eighth e, for each tile and row. One instruction tests a whole byte.
    uint64_t seen = 0;
#pragma unroll
    for (int i = 0; i < 2 * kStepTiles; ++i) {
      const uint64_t bits = __shfl_sync(kAllLanes, own, i * 8 + thread % kWarpLanes / 4) >> thread % 4 * 2;
      seen |= (bits & 0x0303030303030303) << 2 * i;
    }
    uint32_t words[2] = {static_cast<uint32_t>(seen), static_cast<uint32_t>(seen >> 32)};
    asm("" : "+r"(words[0]), "+r"(words[1]));  // Or the compiler takes the bytes apart again.
#pragma unroll
    for (int bit = 0; bit < 64; ++bit) {
      const int tile = bit / 4 % 2;
      if (tile < kStepTiles && (words[bit / 32] & 1U << bit % 32) == 0)
        scores[tile * 8 + bit / 8][bit / 2 % 2][bit % 2] = kEmpty;
    }
  }

  // Registers are too scarce to keep it.
  __device__ __forceinline__ ScoreRule RuleOf(const RowBlock& block, int which) const {
    const CallIo& call = params_.calls[block.call];
    return {call, call.TermsOf(block.Head(min(first_row_ + GroupRow(which), block.rows - 1), params_.heads)),
            kLog2E};
  }

  // Turns the products into scores, with NaN for those that overflow.
  template <class Keys, class Values>
  __device__ __forceinline__ void ApplyRules(Sums<kTokens>& scores, Terms& terms,
                                             const Step<kStepTiles>& step, Keys keys, Values values) const {
    if constexpr (kHas<Keys>) {
      if ((cares_ & kUnevenKeys) != 0) {
        ForEach(scores,
                [&](float& score, int eighth, int, int column) { score *= keys->Of(eighth, column); });
        terms.slopes[0] = scales_[0], terms.slopes[1] = scales_[1];
      }
    }
    ForEach(scores,
            [&](float& score, int, int which, int) { score = NanIfInfinite(score * terms.slopes[which]); });
    terms.slopes[0] = terms.slopes[1] = 1;
    const CallIo& call = params_.calls[cursor_.Field(offsetof(RowBlock, call))];
    if (call.softcap > 0) {
      const ScoreRule rule(call, HeadTerms(), kLog2E);
      ForEach(scores, [&](float& score, int, int, int) { score = rule.Capped<FastTanh>(score); });
    }
    if ((cares_ & kBiased) != 0) AddAlibi(scores, step);
    if constexpr (kHas<Values>) {
      if ((cares_ & kUnevenValues) == 0) return;
      ForEach(scores, [&](float& score, int eighth, int, int column) {
        score += __log2f(values->Of(eighth, column));
      });
      terms.shift = 0;
    }
  }

  __device__ __forceinline__ void AddAlibi(Sums<kTokens>& scores, const Step<kStepTiles>& step) const {
    const RowBlock block = cursor_.item().block;
    const ScoreRule rules[] = {RuleOf(block, 0), RuleOf(block, 1)};
    const int positions[] = {block.Position(first_row_ + GroupRow(0), params_.heads),
                             block.Position(first_row_ + GroupRow(1), params_.heads)};
    const uint32_t lane = SeldomThread();
    ForEach(scores, [&](float& score, int eighth, int which, int column) {
      const int first =
          positions[which] - step.tiles[eighth / 8].positions().begin - static_cast<int>(lane % 4 * 2);
      score =
          rules[which].Biased(score, static_cast<float>(first) - static_cast<float>(eighth % 8 * 8 + column));
    });
  }

  const AttendParams& params_;
  const ItemCursor& cursor_;
  const int first_row_;
  float scales_[2];
  float key_factor_ = 1;
  float shift_ = 0;
  float share_ = 1;
  uint32_t cares_;
  Levels levels_;
  float sums_[2] = {};  // Of this lane's columns.
};

}  // namespace shardattn::cuda::hopper
