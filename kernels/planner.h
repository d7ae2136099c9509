// Shares a ragged batch evenly among workers: thread blocks on a GPU, threads on a CPU.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/batch.h"

namespace shardattn {

// How query heads share KV heads: each of those serves `group` consecutive ones.
struct Heads {
  Heads() = default;
  Heads(int32_t query_heads, int32_t kv_heads)
      : count(query_heads), group(query_heads / kv_heads), reciprocal(CeilDiv(1 << 22, group)) {}

  // index / group, for an index below group + 256. A GPU divides in some twenty instructions.
  SHARDATTN_HOST_DEVICE int32_t GroupsIn(int32_t index) const { return index * reciprocal >> 22; }

  int32_t count = 0;
  int32_t group = 0;
  int32_t reciprocal = 0;
};

// Query rows of one entry that read the same KV head. Row r of an entry is head r % group, within the group,
// of its query r / group.
struct RowBlock {
  // The position of the block's `row`.
  SHARDATTN_HOST_DEVICE int32_t Position(int32_t row, Heads heads) const {
    return position + heads.GroupsIn(first_head + row);
  }

  SHARDATTN_HOST_DEVICE PositionRange Queries(Heads heads) const {
    return {position, Position(rows - 1, heads) + 1};
  }

  SHARDATTN_HOST_DEVICE int32_t Head(int32_t row, Heads heads) const {
    return (kv_head - heads.GroupsIn(first_head + row)) * heads.group + first_head + row;
  }

  // The index of the block's `row` in its call's [tokens, query heads] tensors. No message holds 2^32 rows.
  SHARDATTN_HOST_DEVICE size_t TensorRow(int32_t row, Heads heads) const {
    return static_cast<uint32_t>(token + heads.GroupsIn(first_head + row)) * heads.count + Head(row, heads);
  }

  int32_t token;       // Of the first row, in its call's tensors.
  int32_t position;    // Of the first row.
  int32_t first_head;  // Of the first row, within the group.
  int32_t kv_head;
  int32_t call;
  int32_t rows;
};

// A block of rows against a run of tiles.
struct WorkItem {
  static constexpr int32_t kNone = -1;

  // Bit i says whether the block's `row` sees slot i of the tile's page.
  SHARDATTN_HOST_DEVICE uint64_t VisibleSlots(int32_t row, Tile tile, Heads heads, const Mask& mask,
                                              const CallIo& io) const {
    const int32_t position = block.Position(row, heads);
    const int64_t token = block.token + (position - block.position);
    return tile.slot_bits() &
           mask.VisibleBits(position, tile.origin(), custom, io.custom_mask + token * io.custom_mask_stride);
  }

  RowBlock block;
  PositionRange custom;  // See Mask.
  int32_t first_tile;
  int32_t tiles;
  int32_t scratch_row;      // Where its partial states go, or kNone if the item finishes its rows.
  int32_t join_row;         // Then the scratch_row of its Join.
  int32_t next;             // The same worker's next item, or kNone.
  int32_t next_first_tile;  // Lets the worker ask for that item and its tiles at the same time.
};

// A block whose tiles were shared out. Part p of row r is at scratch_row + p * block.rows + r.
struct alignas(16) Join {
  RowBlock block;
  int32_t scratch_row;
  int32_t parts;
};

struct Plan {
  // Worker w starts at items[w].
  std::vector<WorkItem> items;
  int32_t workers = 0;
  int64_t longest = 0;  // The steps of the busiest, with its items' cost.

  // Without fixed splits, at most one for each worker, with at most two parts for each worker in all.
  std::vector<Join> joins;
  int32_t scratch_rows = 0;
};

struct PlanOptions {
  int32_t kv_heads;
  int32_t block_rows;      // The most rows in a block.
  int32_t workers;         // The most workers.
  int32_t min_share;       // No worker is started for fewer steps than this.
  int32_t step_tiles = 1;  // How many tiles a worker takes at a time.

  // What loading a block's queries and storing its outputs cost, in steps.
  int32_t item_cost = 1;

  // What joining splits costs, in steps, when they come from all workers. That of a few is a third as much.
  int32_t join_cost = 0;

  // Splits each entry as it would be split alone, so that its sums do not depend on the others.
  bool fixed_splits = false;
};

// Plans `entries`, whose tiles are among `tiles`. Those that a block's mask hides are left out.
Plan MakePlan(const Batch& batch, std::span<const BatchEntry> entries, std::span<const Tile> tiles,
              const PlanOptions& options);

// How many of the first `entries` one plan can take with `scratch_rows`, which is at least two blocks for
// each worker. That is all of them without fixed splits, and otherwise at least one.
size_t EntriesThatFit(const Batch& batch, std::span<const BatchEntry> entries, const PlanOptions& options,
                      int64_t scratch_rows);

}  // namespace shardattn
