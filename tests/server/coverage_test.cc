#include "server/merge/coverage.h"

#include "tests/support/matchers.h"
#include "tests/support/must.h"

namespace shardattn::testing {
namespace {

// For 100 tokens, the last of which has epoch 2.
StatusOr<PositionRanges> Missing(Spans covered) { return Uncovered({0, 100}, 2, covered); }

TEST(CoverageTest, SpansThatTileAndChainLeaveNothingMissing) {
  EXPECT_EQ(Must(Missing({{{60, 100}, 2, 1}, {{0, 30}, 0, 0}, {{30, 60}, 1, 0}})), PositionRanges());
}

TEST(CoverageTest, GapsAreMissing) {
  EXPECT_EQ(Must(Missing({{{10, 20}, 2, 2}, {{30, 90}, 2, 2}})),
            (PositionRanges{{0, 10}, {20, 30}, {90, 100}}));
  EXPECT_EQ(Must(Missing({})), (PositionRanges{{0, 100}}));
}

TEST(CoverageTest, TokensOfAnotherEpochAreMissing) {
  EXPECT_EQ(Must(Missing({{{0, 60}, 0, 0}, {{60, 100}, 1, 0}})), (PositionRanges{{60, 100}}));
  EXPECT_EQ(Must(Missing({{{0, 60}, 0, 0}, {{60, 100}, 2, 1}})), (PositionRanges{{0, 60}}));
}

TEST(CoverageTest, TokensCountedTwiceOrNotAskedForAreAnError) {
  for (const Spans& covered : {Spans{{{0, 61}, 2, 0}, {{60, 100}, 2, 2}},
                               Spans{{{0, 100}, 2, 0}, {{0, 100}, 2, 0}}, Spans{{{0, 101}, 2, 0}}}) {
    EXPECT_THAT(Missing(covered).status(), Fails(StatusCode::kInternal, "not asked for"));
  }
}

}  // namespace
}  // namespace shardattn::testing
