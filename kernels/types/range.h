#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/types/limits.h"
#include "kernels/types/portable.h"

namespace shardattn {

// The token positions from `begin` up to, but not including, `end`.
struct PositionRange {
  SHARDATTN_HOST_DEVICE constexpr int32_t size() const { return end - begin; }
  SHARDATTN_HOST_DEVICE constexpr bool empty() const { return end <= begin; }
  SHARDATTN_HOST_DEVICE constexpr bool Contains(int32_t position) const {
    return begin <= position && position < end;
  }
  constexpr PositionRange Intersect(PositionRange other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  bool operator==(const PositionRange&) const = default;

  int32_t begin = 0;
  int32_t end = 0;
};

}  // namespace shardattn
