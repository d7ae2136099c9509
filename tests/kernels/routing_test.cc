#include "kernels/cuda/routing.h"

#include <random>

#include "gmock/gmock.h"

namespace shardattn::cuda {
namespace {

using ::testing::ElementsAre;

constexpr int32_t kKvHeads = 8;
constexpr int32_t kGroup = 4;

// Three decode kernels and a prefill kernel, as on an H100.
std::vector<LoadedKernel> Kernels(int spare_rows = 0) {
  std::vector<LoadedKernel> kernels;
  for (const int rows : {8, 16, 32, 128}) {
    LoadedKernel& kernel = kernels.emplace_back();
    kernel.block_rows = rows;
    kernel.step_tiles = rows == 128 ? 2 : 1;
    kernel.workers = rows == 128 ? 132 : 264;
  }
  kernels.back().spare_rows = spare_rows;
  return kernels;
}

struct Size {
  int32_t queries;
  int32_t tiles;
};

// Routing does not look at the tiles themselves.
Batch BatchOf(const std::vector<Size>& sizes) {
  Batch batch{.query_heads = kGroup * kKvHeads, .mask = {}, .entries = {}, .tiles = {}};
  int32_t token = 0;
  for (const auto [queries, tiles] : sizes) {
    batch.entries.push_back({.first_token = token,
                             .queries = {1000 + token, 1000 + token + queries},
                             .first_tile = 0,
                             .tiles = tiles});
    token += queries;
  }
  return batch;
}

std::vector<int32_t> QueriesOfEachKernel(const std::vector<Size>& sizes, int spare_rows = 0,
                                         bool by_rows_alone = false) {
  std::vector<int32_t> counts;
  for (const auto& entries : Route(BatchOf(sizes), kKvHeads, Kernels(spare_rows), by_rows_alone)) {
    counts.push_back(0);
    for (const BatchEntry& entry : entries) counts.back() += entry.queries.size();
  }
  return counts;
}

TEST(RoutingTest, EachEntryOfALargeBatchGoesToTheFirstKernelWithRoomForIt) {
  EXPECT_THAT(QueriesOfEachKernel({{2, 100}, {3, 100}, {8, 100}, {9, 100}, {500, 100}}),
              ElementsAre(2, 3, 8, 509));
}

TEST(RoutingTest, ASmallBatchGoesToOneKernelForFewRows) {
  EXPECT_THAT(QueriesOfEachKernel({{1, 4}, {9, 4}}), ElementsAre(10, 0, 0, 0));
  EXPECT_THAT(QueriesOfEachKernel({{100, 1}}), ElementsAre(0, 100, 0, 0));
  EXPECT_THAT(QueriesOfEachKernel({{1, 4}, {9, 4}}, 0, /*by_rows_alone=*/true), ElementsAre(1, 0, 0, 9));
}

TEST(RoutingTest, RowsPastAWholeBlockChangeKernelOnlyIfThatSparesEnough) {
  EXPECT_THAT(QueriesOfEachKernel({{33, 1000}, {38, 1000}, {39, 1000}}, 24), ElementsAre(1, 0, 6, 103));
  EXPECT_THAT(QueriesOfEachKernel({{33, 100}}, 24), ElementsAre(0, 0, 0, 33));
  EXPECT_THAT(QueriesOfEachKernel({{33, 1000}}, 24, /*by_rows_alone=*/true), ElementsAre(0, 0, 0, 33));
}

TEST(RoutingTest, EveryQueryIsRoutedOnceAndKeepsItsPosition) {
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    std::vector<Size> sizes(1 + random() % 5);
    for (Size& size : sizes)
      size = {static_cast<int32_t>(random() % 70),
              static_cast<int32_t>(random() % (round % 2 == 0 ? 4 : 1000))};
    const Batch batch = BatchOf(sizes);
    std::vector<int> times(batch.entries.back().first_token + sizes.back().queries);
    for (const auto& entries : Route(batch, kKvHeads, Kernels(24), /*by_rows_alone=*/false)) {
      for (const BatchEntry& entry : entries) {
        ASSERT_EQ(entry.queries.begin, 1000 + entry.first_token);
        for (int32_t i = 0; i < entry.queries.size(); ++i) ++times.at(entry.first_token + i);
      }
    }
    ASSERT_THAT(times, ::testing::Each(1));
  }
}

}  // namespace
}  // namespace shardattn::cuda
