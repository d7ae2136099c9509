#pragma once

#include <span>

#include "base/status.h"
#include "model/span.h"

namespace shardattn {

// The coverage check. It proves, from what the shards say they read, that a query's visible positions were
// each attended exactly once, as the caller last wrote them. `last_epoch` is that of the last visible token.
//
// Returns, in order, the positions that no shard answered for or answered for at another epoch. Fails if a
// span overlaps another or lies outside the visible positions, which would weigh tokens wrongly. Reorders
// `covered`.
StatusOr<PositionRanges> Uncovered(PositionRange visible, Epoch last_epoch, std::span<Span> covered);

}  // namespace shardattn
