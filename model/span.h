#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/types/range.h"

namespace shardattn {

// Tells apart the contents that one position has had. The writer raises it to write a position again, so
// epochs never fall along a sequence, and a token's epoch stands for all the tokens before it too.
using Epoch = uint64_t;

// Consecutive tokens of one layer of a sequence.
struct Span {
  bool operator==(const Span&) const = default;

  PositionRange range;
  Epoch epoch = 0;           // Of the last token. In a write, and in a holding, of every token.
  Epoch previous_epoch = 0;  // Of the token before the first.
};

using Spans = absl::InlinedVector<Span, 2>;
using PositionRanges = absl::InlinedVector<PositionRange, 2>;

// What one shard has of one sequence.
struct Holding {
  std::vector<Spans> layers;  // None if it has nothing.
  bool released = false;
};

// Such as "[0, 64) [128, 130)". A long list is cut short.
std::string Describe(const PositionRanges& ranges);

}  // namespace shardattn
