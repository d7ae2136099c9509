#include "kernels/planner.h"

#include <algorithm>
#include <bit>
#include <deque>

namespace shardattn {
namespace {

// A worker takes up to this share more than its due rather than split a block, since splits need a join.
constexpr int64_t kSlackDivisor = 24;

// The rounds of blocks in which short ones fill the gaps that long ones leave.
constexpr size_t kLastRounds = 4;

// A share that never ends.
constexpr int64_t kNoShare = INT64_MAX / 2;

// Lists every block with the tiles that it sees. Neighbours in the list run side by side, so they share a
// KV head, which keeps it in the cache; and the last queries, which see most, come first.
std::vector<WorkItem> ListBlocks(const Batch& batch, std::span<const BatchEntry> entries,
                                 std::span<const Tile> all_tiles, const PlanOptions& options) {
  const Heads heads(batch.query_heads, options.kv_heads);
  const int32_t group = heads.group;
  std::vector<WorkItem> blocks;
  blocks.reserve(entries.size() * options.kv_heads);
  for (const BatchEntry& entry : entries) {
    const auto tiles = all_tiles.subspan(entry.first_tile, entry.tiles);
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
      const PositionRange visible = batch.mask.VisibleToAny(block.Queries(heads), entry.custom);
      const auto first = std::ranges::partition_point(
          tiles, [&](const Tile& tile) { return tile.positions().end <= visible.begin; });
      const auto last = std::ranges::partition_point(
          tiles, [&](const Tile& tile) { return tile.positions().begin < visible.end; });
      blocks.push_back({.block = block,
                        .custom = entry.custom,
                        .first_tile = entry.first_tile + static_cast<int32_t>(first - tiles.begin()),
                        .tiles = static_cast<int32_t>(last - first),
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

// Short blocks go last, where they fill the gaps that would otherwise take splits.
void EndWithShortBlocks(std::span<WorkItem> blocks, int32_t workers) {
  const auto size_class = [](const WorkItem& item) {
    return std::bit_width(static_cast<uint32_t>(item.tiles));
  };
  const auto last = blocks.last(std::min(blocks.size(), kLastRounds * workers));
  if (!std::ranges::is_sorted(last, std::greater(), size_class))
    std::ranges::stable_sort(last, std::greater(), size_class);
}

// Work is counted in steps.
int64_t Cost(const WorkItem& item, const PlanOptions& options) {
  return CeilDiv(item.tiles, options.step_tiles) + options.item_cost;
}

// With fixed splits: the tiles in each part of the entry's blocks. Alone, it would just fill the workers.
int32_t PartTiles(const Batch& batch, const BatchEntry& entry, const PlanOptions& options) {
  constexpr int32_t kMinPartTiles = 8;
  const int64_t rows = int64_t{entry.queries.size()} * (batch.query_heads / options.kv_heads);
  const int64_t blocks = std::max<int64_t>(1, CeilDiv<int64_t>(rows, options.block_rows) * options.kv_heads);
  const auto parts = static_cast<int32_t>(std::max<int64_t>(1, options.workers / blocks));
  return CeilDiv(std::max(kMinPartTiles, CeilDiv(entry.tiles, parts)), options.step_tiles) *
         options.step_tiles;
}

// Leaves a few workers out if the rest then get the same number of blocks, and so tend to end together.
int32_t EvenWorkers(int64_t blocks, int32_t workers) {
  const int64_t rounds = std::max<int64_t>(1, CeilDiv<int64_t>(blocks, workers));
  const auto even = static_cast<int32_t>(CeilDiv(blocks, rounds));
  return even >= workers - workers / kSlackDivisor ? even : workers;
}

// Deals each block to the worker that has least so far, splitting it where that worker's share ends.
class Dealer {
 public:
  Dealer(const PlanOptions& options, int32_t workers, int64_t share) : options_(options), share_(share) {
    plan_.items.resize(workers);
    for (int32_t worker = 0; worker < workers; ++worker) seats_.push_back({share, worker, WorkItem::kNone});
  }

  // With `part_tiles` it splits the block into parts of that many instead.
  void Deal(WorkItem rest, int32_t part_tiles = 0) {
    const auto fits = [&] { return part_tiles > 0 ? rest.tiles <= part_tiles : Fits(rest); };
    rest.scratch_row = fits() ? WorkItem::kNone : plan_.scratch_rows;
    if (rest.scratch_row == WorkItem::kNone) return Give(rest);
    rest.join_row = rest.scratch_row;
    Join join{.block = rest.block, .scratch_row = rest.scratch_row, .parts = 0};
    while (rest.tiles > 0) {
      WorkItem part = rest;
      if (!fits())
        part.tiles = part_tiles > 0 ? part_tiles
                                    : static_cast<int32_t>(seats_.front().room - options_.item_cost) *
                                          options_.step_tiles;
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
  struct Seat {
    int64_t room;
    int32_t worker;
    int32_t last_item;
  };

  bool Fits(const WorkItem& item) const {
    return seats_.size() == 1 || Cost(item, options_) <= seats_.front().room + share_ / kSlackDivisor;
  }

  void Give(const WorkItem& item) {
    Seat seat = seats_.front();
    seats_.pop_front();
    const int32_t worker = seat.worker;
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
    seat.room -= Cost(item, options_);
    plan_.longest = std::max(plan_.longest, share_ - seat.room);
    if (seat.room <= options_.item_cost && !seats_.empty()) return;
    // With blocks of one size, its place is always the last.
    const bool last = seats_.empty() || seats_.back().room >= seat.room;
    seats_.insert(
        last ? seats_.end() : std::ranges::upper_bound(seats_, seat.room, std::greater(), &Seat::room), seat);
  }

  const PlanOptions options_;
  const int64_t share_;
  std::deque<Seat> seats_;  // The workers that still have room, those with most first.
  Plan plan_;
};

}  // namespace

size_t EntriesThatFit(const Batch& batch, std::span<const BatchEntry> entries, const PlanOptions& options,
                      int64_t scratch_rows) {
  for (size_t i = 0; options.fixed_splits && i < entries.size(); ++i) {
    const int64_t parts = CeilDiv(entries[i].tiles, PartTiles(batch, entries[i], options));
    if (parts > 1) scratch_rows -= parts * entries[i].queries.size() * batch.query_heads;
    if (scratch_rows < 0) return i;
  }
  return entries.size();
}

Plan MakePlan(const Batch& batch, std::span<const BatchEntry> entries, std::span<const Tile> tiles,
              const PlanOptions& options) {
  if (options.fixed_splits) {
    Dealer dealer(options, options.workers, kNoShare);
    for (const BatchEntry& entry : entries) {
      const int32_t part_tiles = PartTiles(batch, entry, options);
      for (const WorkItem& block : ListBlocks(batch, {&entry, 1}, tiles, options))
        dealer.Deal(block, part_tiles);
    }
    return std::move(dealer).Finish();
  }
  std::vector<WorkItem> blocks = ListBlocks(batch, entries, tiles, options);
  EndWithShortBlocks(blocks, options.workers);
  int64_t cost = 0;
  int64_t dearest = 0;
  for (const WorkItem& block : blocks) {
    cost += Cost(block, options);
    dearest = std::max(dearest, Cost(block, options));
  }
  // Many blocks of different sizes come out even on any number of workers.
  const bool varied = blocks.size() > kLastRounds * options.workers &&
                      dearest * std::ssize(blocks) > cost + cost / kSlackDivisor;
  const int32_t workers = varied ? options.workers : EvenWorkers(std::ssize(blocks), options.workers);
  // Each worker may pay for one more item than there are blocks: the part that it splits off.
  const int64_t share =
      std::max<int64_t>(CeilDiv<int64_t>(cost, workers), options.min_share) + options.item_cost;
  const auto deal = [&](int64_t each) {
    Dealer dealer(options, workers, each);
    for (const WorkItem& block : blocks) dealer.Deal(block);
    return std::move(dealer).Finish();
  };
  Plan split = deal(share);

  // Whole blocks may be less even, and still end before the splits would be joined.
  const int64_t joined = split.longest + options.join_cost / (2 * std::ssize(blocks) >= workers ? 1 : 3);
  if (split.joins.empty() || dearest > joined) return split;
  Plan whole = deal(kNoShare);
  return std::move(whole.longest <= joined ? whole : split);
}

}  // namespace shardattn
