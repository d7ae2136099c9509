// The conventions for an LSE outside the service, and the way from and to the one inside.
#pragma once

#include <cstdint>

#include "model/tensor.h"

namespace shardattn {

enum class LseBase : uint8_t { kE, kTwo };
enum class LseLayout : uint8_t { kTokensHeads, kHeadsTokens };

struct LseFormat {
  bool operator==(const LseFormat&) const = default;

  LseBase base = LseBase::kE;
  LseLayout layout = LseLayout::kTokensHeads;
};

// An outside LSE for all the rows of a tensor shaped `o`.
template <class Float>
struct OutsideLse {
  Float* values;
  LseFormat format;
  TensorShape o;
};

// Some of its tokens in the inside convention. +inf, which some producers write for an empty row, becomes
// -inf.
Tensor ImportLse(const OutsideLse<const float>& from, int64_t first_token, int64_t tokens);

// Writes an inside LSE to its place among the tokens of `to`.
void ExportLse(std::span<const float> lse, const OutsideLse<float>& to, int64_t first_token);

}  // namespace shardattn
