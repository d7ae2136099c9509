#include "base/arena.h"

#include <algorithm>
#include <random>

#include "tests/support/matchers.h"
#include "tests/support/must.h"

namespace shardattn::testing {
namespace {

TEST(ArenaTest, BuffersNeverOverlapAndFreeSpaceJoinsUp) {
  constexpr size_t kSize = 1 << 20;
  const std::shared_ptr<Arena> arena = Must(Arena::Create(kSize));
  std::mt19937 random(1);
  std::vector<Buffer> buffers(64);
  for (int round = 0; round < 5000; ++round) {
    const size_t index = random() % buffers.size();
    const auto mark = static_cast<std::byte>(index);
    ASSERT_EQ(std::count(buffers[index].data(), buffers[index].data() + buffers[index].size(), mark),
              buffers[index].size());
    buffers[index] = Must(arena->Allocate(random() % 8000));
    std::fill_n(buffers[index].data(), buffers[index].size(), mark);
  }
  EXPECT_THAT(arena->Allocate(kSize).status(), Fails(StatusCode::kResourceExhausted, "no room"));
  buffers.clear();
  EXPECT_EQ(arena->used(), 0);
  EXPECT_OK(arena->Allocate(kSize).status());
}

TEST(ArenaTest, OnlyBytesOutOfReachAreCopied) {
  const std::shared_ptr<Arena> arena = Must(Arena::Create(1 << 16));
  const absl::Cord outside(std::string(1000, 'x'));
  const absl::Cord staged = Must(arena->Stage(outside));
  EXPECT_EQ(staged, outside);
  EXPECT_TRUE(arena->Reaches(FlatData(staged)));
  EXPECT_EQ(FlatData(Must(arena->Stage(staged))), FlatData(staged));
  const absl::Cord misaligned = staged.Subcord(2, 900);
  EXPECT_NE(FlatData(Must(arena->Stage(misaligned))), FlatData(misaligned));
}

}  // namespace
}  // namespace shardattn::testing
