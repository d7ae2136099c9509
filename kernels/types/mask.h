#pragma once

#include <cstdint>

#include "kernels/types/portable.h"
#include "kernels/types/range.h"

namespace shardattn {

// Which keys a query sees, by absolute position. Routing, planning and every kernel ask this one type.
struct Mask {
  // The positions that at least one of `queries` sees.
  SHARDATTN_HOST_DEVICE constexpr PositionRange Visible(PositionRange queries) const {
    return {0, causal ? queries.end : kMaxPosition};
  }
  SHARDATTN_HOST_DEVICE constexpr PositionRange Visible(int32_t query) const {
    return Visible({query, query + 1});
  }
  bool operator==(const Mask&) const = default;

  bool causal = true;
};

}  // namespace shardattn
