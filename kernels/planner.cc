#include "kernels/planner.h"

#include <algorithm>

namespace shardattn {
namespace {

// Work is counted in tiles. Loading a block's queries and storing its outputs costs about one more.
constexpr int64_t kItemCost = 1;

// A worker takes up to this share more than its due rather than split a block, since splits need a join.
constexpr int64_t kSlackDivisor = 24;

// Lists every block with the tiles that it sees. Neighbours in the list run side by side, so they share a
// KV head, which keeps it in the cache; and the last queries, which see most, come first.
std::vector<WorkItem> ListBlocks(const Batch& batch, std::span<const BatchEntry> entries,
                                 const PlanOptions& options) {
  const Heads heads(batch.query_heads, options.kv_heads);
  const int32_t group = heads.group;
  std::vector<WorkItem> blocks;
  blocks.reserve(entries.size() * options.kv_heads);
  for (const BatchEntry& entry : entries) {
    const auto tiles = std::span(batch.tiles).subspan(entry.first_tile, entry.tiles);
    const int64_t rows = int64_t{entry.queries.size()} * group;
    const size_t first_block = blocks.size();
    for (int64_t index = CeilDiv<int64_t>(rows, options.block_rows) - 1; index >= 0; --index) {
      const int64_t first_row = index * options.block_rows;
      const auto query = static_cast<int32_t>(first_row / group);
      const RowBlock block{
          .token = entry.first_token + query,
          .position = entry.queries.begin + query,
          .first_head = static_cast<int32_t>(first_row % group),
          .kv_head = 0,
          .call = entry.call,
          .rows = static_cast<int32_t>(std::min<int64_t>(options.block_rows, rows - first_row))};
      const PositionRange visible =
          batch.mask.Visible({block.position, block.Position(block.rows - 1, heads) + 1});
      const auto seen = std::ranges::partition_point(
          tiles, [&](const Tile& tile) { return tile.positions().begin < visible.end; });
      blocks.push_back({.block = block,
                        .first_tile = entry.first_tile,
                        .tiles = static_cast<int32_t>(seen - tiles.begin()),
                        .scratch_row = WorkItem::kNone,
                        .join_row = WorkItem::kNone,
                        .next = WorkItem::kNone,
                        .next_first_tile = 0});
    }
    const size_t head_blocks = blocks.size() - first_block;
    for (size_t i = head_blocks; i < head_blocks * options.kv_heads; ++i) {
      blocks.push_back(blocks[first_block + i - head_blocks]);
      ++blocks.back().block.kv_head;
    }
  }
  return blocks;
}

// Leaves a few workers out if the rest then get the same number of blocks, and so tend to end together.
int32_t EvenWorkers(int64_t blocks, int32_t workers) {
  const int64_t rounds = std::max<int64_t>(1, CeilDiv<int64_t>(blocks, workers));
  const auto even = static_cast<int32_t>(CeilDiv(blocks, rounds));
  return even >= workers - workers / kSlackDivisor ? even : workers;
}

// Deals blocks to the workers in turn, splitting one where a worker's share ends.
class Dealer {
 public:
  Dealer(int32_t workers, int64_t share) : share_(share), seats_(workers) {
    plan_.items.resize(workers);
    for (int32_t worker = 0; worker < workers; ++worker) {
      seats_[worker] = {.room = share, .last_item = WorkItem::kNone, .next = (worker + 1) % workers};
    }
    previous_ = workers - 1;
  }

  void Deal(WorkItem rest) {
    rest.scratch_row = Fits(rest) ? WorkItem::kNone : plan_.scratch_rows;
    if (rest.scratch_row == WorkItem::kNone) return Give(rest);
    rest.join_row = rest.scratch_row;
    Join join{.block = rest.block, .scratch_row = rest.scratch_row, .parts = 0};
    while (rest.tiles > 0) {
      WorkItem part = rest;
      if (!Fits(rest)) part.tiles = static_cast<int32_t>(seats_[current()].room - kItemCost);
      Give(part);
      rest.first_tile += part.tiles;
      rest.tiles -= part.tiles;
      rest.scratch_row += rest.block.rows;
      ++join.parts;
    }
    plan_.scratch_rows = rest.scratch_row;
    plan_.joins.push_back(join);
  }

  Plan Finish() && { return std::move(plan_); }

 private:
  // The workers that still have room form a ring.
  struct Seat {
    int64_t room;
    int32_t last_item;
    int32_t next;
  };

  int32_t current() const { return seats_[previous_].next; }

  bool Fits(const WorkItem& item) const {
    const bool last_worker = current() == previous_;
    return last_worker || item.tiles + kItemCost <= seats_[current()].room + share_ / kSlackDivisor;
  }

  void Give(const WorkItem& item) {
    const int32_t worker = current();
    Seat& seat = seats_[worker];
    if (seat.last_item == WorkItem::kNone) {
      plan_.items[worker] = item;
      seat.last_item = worker;
      plan_.workers = worker + 1;
    } else {
      const auto index = static_cast<int32_t>(plan_.items.size());
      plan_.items[seat.last_item].next = index;
      plan_.items[seat.last_item].next_first_tile = item.first_tile;
      plan_.items.push_back(item);
      seat.last_item = index;
    }
    seat.room -= item.tiles + kItemCost;
    if (seat.room > kItemCost) {
      previous_ = worker;
    } else {
      seats_[previous_].next = seat.next;
    }
  }

  const int64_t share_;
  std::vector<Seat> seats_;
  int32_t previous_;  // The worker before the one whose turn it is.
  Plan plan_;
};

}  // namespace

Plan MakePlan(const Batch& batch, std::span<const BatchEntry> entries, const PlanOptions& options) {
  const std::vector<WorkItem> blocks = ListBlocks(batch, entries, options);
  int64_t cost = 0;
  for (const WorkItem& block : blocks) cost += block.tiles + kItemCost;
  const int32_t workers = EvenWorkers(std::ssize(blocks), options.workers);
  // Each worker may pay for one more item than there are blocks: the part that it splits off.
  const int64_t share = std::max<int64_t>(CeilDiv<int64_t>(cost, workers), options.min_share) + kItemCost;
  Dealer dealer(workers, share);
  for (const WorkItem& block : blocks) dealer.Deal(block);
  return std::move(dealer).Finish();
}

}  // namespace shardattn
