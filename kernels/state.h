// The algebra of partial attention states, for the host and the GPU.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/types/portable.h"

namespace shardattn {

// The largest score, and the LSE, of a row that has seen no key.
inline constexpr float kEmpty = -INFINITY;

#ifdef __CUDA_ARCH__
SHARDATTN_HOST_DEVICE float Exp(float x) { return __expf(x); }
SHARDATTN_HOST_DEVICE float Log(float x) { return __logf(x); }
#else
SHARDATTN_HOST_DEVICE float Exp(float x) { return std::exp(x); }
SHARDATTN_HOST_DEVICE float Log(float x) { return std::log(x); }
#endif

// For a maximum that is to be subtracted from scores: -inf from itself would give NaN.
SHARDATTN_HOST_DEVICE float ZeroIfEmpty(float max) { return max == kEmpty ? 0 : max; }

// The softmax denominator of one row, sum · exp(max). A finished state with LSE x is {x, 1}.
// A NaN in either member marks the row as spoilt, and spreads to whatever it is added to.
struct alignas(8) Mass {
  SHARDATTN_HOST_DEVICE bool empty() const { return max == kEmpty && sum == sum; }

  // What to multiply values by when they move from being relative to exp(from) to relative to exp(max).
  SHARDATTN_HOST_DEVICE float WeightOf(float from) const { return from == kEmpty ? 0 : Exp(from - max); }

  // Raises `max` to at least `score`, and returns the factor for what has been accumulated so far.
  SHARDATTN_HOST_DEVICE float Raise(float score) {
    const float old_max = max;
    max = fmaxf(max, score);
    const float factor = WeightOf(old_max);
    sum *= factor;
    return factor;
  }

  // Adds `part`, whose max must have gone through Raise(), and returns the weight of its values.
  SHARDATTN_HOST_DEVICE float Add(Mass part) {
    const float weight = WeightOf(part.max);
    sum += weight * part.sum;
    return weight;
  }

  // Adds the row's sink, the score of a key whose value is 0, unless that is kEmpty. Returns what turns the
  // accumulated values into the output.
  SHARDATTN_HOST_DEVICE float Finish(float sink) {
    float factor = 1;
    if (sink != kEmpty) {
      factor = Raise(sink);
      Add({sink, 1});
    }
    return empty() ? 0 : factor / sum;
  }

  SHARDATTN_HOST_DEVICE float Lse() const { return empty() ? kEmpty : max + Log(sum); }

  float max = kEmpty;
  float sum = 0;
};

// A row's mass and `kWidth` channels of its output, not yet normalised.
template <int kWidth>
struct State {
  // Adds `parts` in order. The values of an empty part are skipped, since they may be anything.
  template <int kCount>
  SHARDATTN_HOST_DEVICE void Add(const State (&parts)[kCount]) {
    float highest = kEmpty;
    SHARDATTN_UNROLL
    for (const State& part : parts) highest = fmaxf(highest, part.mass.max);
    const float factor = mass.Raise(highest);
    SHARDATTN_UNROLL
    for (float& value : values) value *= factor;
    SHARDATTN_UNROLL
    for (const State& part : parts) {
      const bool empty = part.mass.empty();
      const float weight = mass.Add(part.mass);
      SHARDATTN_UNROLL
      for (int i = 0; i < kWidth; ++i) values[i] = empty ? values[i] : values[i] + weight * part.values[i];
    }
  }

  Mass mass;
  float values[kWidth];
};

// How a row of DType::kScaledInt16 is coded, given its largest magnitude (NaN if any value is not finite).
struct RowScale {
  SHARDATTN_HOST_DEVICE explicit RowScale(float largest)
      : decode(largest / 32767), encode(decode >= FLT_MIN ? 1 / decode : 0) {}

  float decode;
  float encode;
};

}  // namespace shardattn
