#include "kernels/planner.h"

#include <algorithm>
#include <map>
#include <random>

#include "gtest/gtest.h"

namespace shardattn {
namespace {

constexpr PlanOptions kGpu{.kv_heads = 8, .block_rows = 8, .workers = 264, .min_share = 1};

Batch Decoding(const std::vector<int>& pages_of_each) {
  Batch batch{.query_heads = 32, .mask = {}, .entries = {}, .tiles = {}};
  for (const int pages : pages_of_each) {
    batch.entries.push_back({.first_token = static_cast<int>(batch.entries.size()),
                             .queries = {pages * kPageTokens, pages * kPageTokens + 1},
                             .first_tile = static_cast<int>(batch.tiles.size()),
                             .tiles = pages});
    for (int page = 0; page < pages; ++page)
      batch.tiles.emplace_back(page, PositionRange{page * kPageTokens, (page + 1) * kPageTokens});
  }
  return batch;
}

// The tiles, plus one for each item, of every worker.
std::vector<int> Loads(const Plan& plan) {
  std::vector<int> loads(plan.workers);
  for (int worker = 0; worker < plan.workers; ++worker) {
    for (int i = worker; i != WorkItem::kNone; i = plan.items[i].next)
      loads[worker] += plan.items[i].tiles + 1;
  }
  return loads;
}

TEST(PlannerTest, RaggedBatchesAreCoveredOnceEvenlyAndWithinTheScratch) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<int> pages(1 + random() % 80);
    for (int& count : pages) count = static_cast<int>(random() % (random() % 8 == 0 ? 2048 : 16));
    const Batch batch = Decoding(pages);
    const Plan plan = MakePlan(batch, batch.entries, batch.tiles, kGpu);

    std::vector<int> reads(batch.tiles.size());
    for (int worker = 0; worker < plan.workers; ++worker) {
      for (int i = worker; i != WorkItem::kNone; i = plan.items[i].next) {
        for (int tile = 0; tile < plan.items[i].tiles; ++tile)
          reads[plan.items[i].first_tile + tile] += 1 << plan.items[i].block.kv_head;
      }
    }
    ASSERT_EQ(std::ranges::count(reads, 0xFF), std::ssize(reads));
    const double due = static_cast<double>(batch.tiles.size() + pages.size()) * kGpu.kv_heads / kGpu.workers;
    ASSERT_LE(std::ranges::max(Loads(plan)), 1.09 * due + 2);
    ASSERT_LE(plan.scratch_rows, 2 * kGpu.workers * 4);
  }
}

TEST(PlannerTest, SequencesThatNearlyFitAreNotSplit) {
  const Batch batch = Decoding(std::vector(64, 64));
  EXPECT_TRUE(MakePlan(batch, batch.entries, batch.tiles, kGpu).joins.empty());
}

TEST(PlannerTest, WorkersAreLeftOutOnlyToEvenUpFewBlocksOrBlocksOfOneSize) {
  const PlanOptions options{.kv_heads = 8, .block_rows = 128, .workers = 132, .min_share = 2};
  const Batch decode = Decoding(std::vector(128, 64));
  EXPECT_EQ(MakePlan(decode, decode.entries, decode.tiles, options).workers, 128);
  Batch prompt = Decoding({128});
  prompt.entries[0].queries = {0, 128 * kPageTokens};
  EXPECT_EQ(MakePlan(prompt, prompt.entries, prompt.tiles, options).workers, 132);
  prompt.entries[0].queries = {0, 16 * kPageTokens};
  EXPECT_LE(MakePlan(prompt, prompt.entries, prompt.tiles, options).workers, 128);
}

TEST(PlannerTest, BlocksStayWholeIfTheyEndBeforeTheirSplitsWouldBeJoined) {
  const auto plan = [](int pages, int32_t join_cost) {
    const Batch batch = Decoding(std::vector(20, pages));
    PlanOptions options = kGpu;
    options.join_cost = join_cost;
    return MakePlan(batch, batch.entries, batch.tiles, options);
  };
  EXPECT_FALSE(plan(6, 0).joins.empty());
  EXPECT_FALSE(plan(60, 2).joins.empty());
  const Plan whole = plan(6, 2);
  EXPECT_TRUE(whole.joins.empty());
  EXPECT_EQ(Loads(whole), std::vector(20 * 8, 6 + 1));
  EXPECT_EQ(whole.longest, 6 + 1);
}

TEST(PlannerTest, TilesBehindTheCausalMaskAreLeftOut) {
  Batch batch = Decoding({100});
  batch.entries[0].queries = {64, 65};
  const Plan plan = MakePlan(batch, batch.entries, batch.tiles,
                             {.kv_heads = 8, .block_rows = 8, .workers = 1, .min_share = 1});
  EXPECT_EQ(Loads(plan), std::vector{8 * (2 + 1)});
}

TEST(PlannerTest, TilesBeforeAWindowOrAChunkAreLeftOut) {
  Batch batch = Decoding({100});
  batch.entries[0].queries = {3210, 3211};
  const PlanOptions one{.kv_heads = 8, .block_rows = 8, .workers = 1, .min_share = 1};
  batch.mask = {.window = 100};
  EXPECT_EQ(Loads(MakePlan(batch, batch.entries, batch.tiles, one)), std::vector{8 * (3 + 1)});
  batch.mask = {.chunk = 3200};
  EXPECT_EQ(Loads(MakePlan(batch, batch.entries, batch.tiles, one)), std::vector{8 * (1 + 1)});
}

TEST(PlannerTest, ScratchDependsOnTheWorkersAndNotOnTheBatch) {
  Batch batch = Decoding({16384});
  batch.entries[0].queries = {(1 << 20) - 2000, 1 << 20};
  const Plan plan =
      MakePlan(batch, batch.entries, batch.tiles,
               {.kv_heads = 8, .block_rows = 128, .workers = 132, .min_share = 2, .step_tiles = 2});
  EXPECT_GT(plan.items.size(), 500);
  EXPECT_LE(plan.scratch_rows, 2 * 132 * 128);
}

}  // namespace
}  // namespace shardattn
