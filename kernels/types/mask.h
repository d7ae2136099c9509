#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/types/portable.h"
#include "kernels/types/range.h"

namespace shardattn {

// Which keys a query sees, by absolute position. Routing, planning and every kernel ask this one type.
//
// A call may also bring a custom mask, whose bits alone decide over a range of positions, `custom`.
struct Mask {
  // Outside a custom range. Neither end falls as the query moves on.
  SHARDATTN_HOST_DEVICE constexpr PositionRange Visible(int32_t query) const {
    PositionRange visible{0, causal ? query + 1 : kMaxPosition};
    if (window > 0) visible = visible.Intersect({query + 1 - window, query + window});
    if (chunk <= 0) return visible;
    const auto first = static_cast<int32_t>(static_cast<uint32_t>(query) / chunk * chunk);
    return visible.Intersect({first, first + chunk});
  }

  // The positions that any of `queries` may see. They are not empty, and lie within `custom` if there is one.
  SHARDATTN_HOST_DEVICE constexpr PositionRange VisibleToAny(PositionRange queries,
                                                             PositionRange custom = {}) const {
    const PositionRange visible{Visible(queries.begin).begin, Visible(queries.end - 1).end};
    return custom.empty() ? visible : visible.Hull(custom);
  }

  // Positions that all of them are sure to see.
  SHARDATTN_HOST_DEVICE constexpr PositionRange VisibleToAll(PositionRange queries,
                                                             PositionRange custom) const {
    const PositionRange visible{Visible(queries.end - 1).begin, Visible(queries.begin).end};
    return custom.empty() ? visible : visible.Intersect({0, custom.begin});
  }

  // Bit i says whether `query` sees position `origin` + i. `bits` is the query's row of the custom mask.
  SHARDATTN_HOST_DEVICE uint64_t VisibleBits(int32_t query, int32_t origin, PositionRange custom,
                                             const std::byte* bits) const {
    const uint64_t usual = Visible(query).Bits(origin);
    const uint64_t replaced = custom.Bits(origin);
    if (replaced == 0) return usual;
    uint64_t given = 0;
    const int32_t first = origin - custom.begin;
    SHARDATTN_UNROLL
    for (int i = 0; i <= 8; ++i) {
      const int32_t index = (first >> 3) + i;
      const int shift = 8 * i - (first & 7);
      if (index < 0 || 8 * index >= custom.size() || shift == 64) continue;
      const auto byte = static_cast<uint64_t>(bits[index]);
      given |= shift < 0 ? byte >> -shift : byte << shift;
    }
    return (usual & ~replaced) | (given & replaced);
  }

  bool operator==(const Mask&) const = default;

  bool causal = true;
  int32_t window = 0;  // If not 0, only keys less than this far from the query.
  int32_t chunk = 0;   // If not 0, only keys whose position divided by this is the same as the query's.
};

}  // namespace shardattn
