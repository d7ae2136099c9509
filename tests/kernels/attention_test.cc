// Inputs on which attention kernels are known to go wrong.
#include <cmath>
#include <deque>

#include "tests/support/backends.h"
#include "tests/support/rig.h"

namespace shardattn::testing {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kFp16 = DType::kFloat16;
constexpr DType kFp32 = DType::kFloat32;
constexpr int kDim = 64;

class KernelTest : public BackendTest {
 protected:
  // The tensors live as long as the test.
  HostTensor& Keep(HostTensor tensor) { return tensors_.emplace_back(std::move(tensor)); }
  HostTensor& Filled(int tokens, float value, DType dtype = kBf16) {
    return Keep(HostTensor({dtype, tokens, 1, kDim}, value));
  }
  HostTensor& Random(const TensorShape& shape, float deviation = 1, float mean = 0) {
    return Keep(HostTensor::Random(shape, tensors_.size(), deviation, mean));
  }

  // With Q = 0, O is the mean of the visible V and LSE is the log of their count.
  reference::Problem Uniform(int queries, int keys, float value, DType dtype = kBf16) {
    return {.q = Filled(queries, 0, dtype).view(),
            .position = keys,
            .k = Filled(keys, 1, dtype).view(),
            .v = Filled(keys, value, dtype).view()};
  }

  static StateTensors Attend(std::vector<reference::Problem> problems, DType out = kFp32, int workers = 0) {
    Rig rig(device(), {.workers = workers});
    return PagedBatch(rig, std::move(problems)).Attend(out);
  }

  static double ExpectMatchesReference(std::vector<reference::Problem> problems, int workers = 0,
                                       int min_pages = 0) {
    Rig rig(device(), {.workers = workers});
    const DType dtype = problems[0].q.shape.dtype;
    PagedBatch batch(rig, std::move(problems), 1, min_pages);
    const PagedBatch::Errors errors = batch.Compare(batch.Attend(dtype));
    EXPECT_TRUE(errors.o.acceptable())
        << errors.o.error() << " against a rounding of " << errors.o.rounding();
    EXPECT_LT(errors.lse, 2e-5);
    return errors.o.error();
  }

  static void ExpectRow(const StateTensors& state, int row, float value, double keys) {
    for (int channel = 0; channel < kDim; ++channel)
      ASSERT_FLOAT_EQ(state.o.Get(row * kDim + channel), value) << "row " << row;
    ASSERT_FLOAT_EQ(state.lse.Get(row), std::log(keys)) << "row " << row;
  }

 private:
  std::deque<HostTensor> tensors_;
};
using AttentionTest = KernelTest;
using LargeAttentionTest = KernelTest;

TEST_P(AttentionTest, RowsWithoutKeysAreWrittenAsEmpty) {
  const StateTensors state = Attend({Uniform(1, 5, 2), Uniform(1, 0, 9), Uniform(1, 7, 3)});
  ExpectRow(state, 0, 2, 5);
  ExpectRow(state, 1, 0, 0);
  ExpectRow(state, 2, 3, 7);
}

TEST_P(AttentionTest, RowsWhoseKeysAreAllMaskedAreEmpty) {
  for (const int workers : {1, 7}) {
    reference::Problem problem = Uniform(200, 150, 2);
    problem.position = 0;
    problem.key_positions = {{10, 160}};
    const StateTensors state = Attend({problem}, kFp32, workers);
    for (int row = 0; row < 200; ++row) ExpectRow(state, row, row < 10 ? 0 : 2, std::clamp(row - 9, 0, 150));
  }
}

TEST_P(AttentionTest, EntriesWithoutQueriesAreSkipped) {
  const StateTensors state = Attend({Uniform(1, 3, 1), Uniform(0, 4, 2), Uniform(0, 0, 3), Uniform(1, 6, 4)});
  ExpectRow(state, 0, 1, 3);
  ExpectRow(state, 1, 4, 6);
  EXPECT_EQ(Attend({Uniform(0, 4, 2)}).o.size(), 0);
}

TEST_P(AttentionTest, NanInUnusedSlotsNeverReachesTheSum) {
  ExpectRow(Attend({Uniform(1, 17, 1)}), 0, 1, 17);
  reference::Problem with_gaps = Uniform(1, 17, 1);
  with_gaps.position = 100;
  with_gaps.key_positions = {{3, 9}, {20, 22}, {60, 69}};
  ExpectRow(Attend({with_gaps}), 0, 1, 17);
}

TEST_P(AttentionTest, TheLastChannelOfAnOddHeadSizeCounts) {
  for (const int dim : {8, 40, 72, 80, 96, 136}) {
    SCOPED_TRACE(dim);
    HostTensor& q = Random({kBf16, 3, 6, dim});
    HostTensor& k = Random({kBf16, 70, 2, dim});
    for (HostTensor* tensor : {&q, &k}) {
      for (int64_t i = 0; i < tensor->size(); ++i) tensor->Set(i, i % dim == dim - 1 ? tensor->Get(i) : 0);
    }
    ExpectMatchesReference({{.q = q.view(), .position = 67, .k = k.view(), .v = Random(k.shape()).view()}});
  }
}

TEST_P(AttentionTest, HugeFiniteInputGivesFiniteOutput) {
  for (const int workers : {1, 2, 8}) {
    ExpectMatchesReference({{.q = Random({kBf16, 2, 8, 256}, 0x1p38).view(),
                             .position = 510,
                             .k = Random({kBf16, 512, 2, 256}, 0x1p38).view(),
                             .v = Random({kBf16, 512, 2, 256}, 0x1p38).view()}},
                           workers);
  }
}

TEST_P(AttentionTest, NarrowingSaturates) { EXPECT_EQ(Attend({Uniform(1, 3, 1e6)}, kFp16).o.Get(0), 65504); }

TEST_P(AttentionTest, ANanOrAnOverflowSpoilsItsRowAndNoOtherSequence) {
  const auto spoilt = [&](float query, float key, float value, int keys) {
    HostTensor& k = Filled(keys, 0);
    HostTensor& v = Filled(keys, 1);
    k.SetRow(keys - 1, key);
    v.SetRow(keys - 1, value);
    if (value == 3e38F) v.SetRow(keys - 2, value);
    return reference::Problem{.q = Filled(1, query).view(), .position = keys, .k = k.view(), .v = v.view()};
  };
  for (const DType out : {kFp32, kBf16, DType::kScaledInt16}) {
    for (const int workers : {1, 16}) {
      const StateTensors state =
          Attend({spoilt(1, NAN, 1, 1), spoilt(1, NAN, 1, 129), spoilt(NAN, 1, 1, 200),
                  spoilt(1e30, 1e30, 1, 200), spoilt(1e30, -1e30, 1, 1), spoilt(1e30, -1e30, 1, 200),
                  spoilt(0, 0, NAN, 200), spoilt(0, 0, 3e38F, 200), Uniform(1, 200, 2)},
                 out, workers);
      const std::vector<double> o = reference::Decode(state.o.view());
      for (size_t row = 0; row < 8; ++row)
        EXPECT_TRUE(std::isnan(o[row * kDim])) << Name(out) << " row " << row;
      for (int row = 0; row < 6; ++row)
        EXPECT_TRUE(std::isnan(state.lse.Get(row))) << Name(out) << " row " << row;
      EXPECT_NEAR(o.back(), 2, 1e-6);
    }
  }
}

TEST_P(AttentionTest, ABlockInManyPartsBesideWholeOnesGetsItsOwnQueries) {
  const auto problem = [&](int queries, int keys) {
    return reference::Problem{.q = Random({kBf16, queries, 3, 72}).view(),
                              .position = keys,
                              .k = Random({kBf16, keys, 1, 72}).view(),
                              .v = Random({kBf16, keys, 1, 40}).view(),
                              .scale = 0.125};
  };
  ExpectMatchesReference({problem(1, 10), problem(2, 6000), problem(1, 5000), problem(20, 5000)},
                         /*workers=*/256);
}

TEST_P(AttentionTest, TheSameBatchGivesTheSameBits) {
  const reference::Problem problem{.q = Random({kBf16, 2, 8, 128}).view(),
                                   .position = 3000,
                                   .k = Random({kBf16, 3000, 2, 128}).view(),
                                   .v = Random({kBf16, 3000, 2, 128}).view(),
                                   .scale = 0.1};
  EXPECT_EQ(Attend({problem}, kFp32, 13).o, Attend({problem}, kFp32, 13).o);
}

TEST_P(LargeAttentionTest, LongFloat16SumsNeitherOverflowNorDrift) {
  for (const int keys : {65536, 262144}) {
    for (const int workers : {1, 0}) {
      const StateTensors state = Attend({Uniform(1, keys, 60000, kFp16)}, kFp16, workers);
      ExpectRow(state, 0, 60000, keys);
    }
  }
}

TEST_P(LargeAttentionTest, Float16ErrorDoesNotGrowWithLength) {
  const HostTensor& q = Random({kFp16, 1, 64, kDim});
  const HostTensor& k = Random({kFp16, 262144, 1, kDim});
  const HostTensor& v = Random(k.shape());
  const auto error = [&](int keys, int workers) {
    return ExpectMatchesReference(
        {{.q = q.view(), .position = keys, .k = k.tokens(0, keys), .v = v.tokens(0, keys), .scale = 0.125}},
        workers);
  };
  const double short_error = error(1024, 0);
  EXPECT_LT(error(65536, 0), 1.1 * short_error);
  EXPECT_LT(error(262144, 1), 1.1 * short_error);
}

TEST_P(LargeAttentionTest, ManyTinyFloat16ProbabilitiesStillCount) {
  constexpr int kKeys = 262144;
  HostTensor& k = Filled(kKeys, 0, kFp16);
  HostTensor& v = Filled(kKeys, 1000, kFp16);
  for (int key = 0; key < kPageTokens; key += 16) {  // Against these, every other key weighs 1.5e-8.
    k.Set(int64_t{key} * kDim, 18);
    v.SetRow(key, 0);
  }
  const StateTensors state =
      Attend({{.q = Filled(1, 1, kFp16).view(), .position = kKeys, .k = k.view(), .v = v.view()}}, kFp32, 1);
  const double tail = (kKeys - 4) * std::exp(-18.0);
  EXPECT_NEAR(state.o.Get(0), 1000 * tail / (4 + tail), 1e-3);
}

TEST_P(LargeAttentionTest, PagesPastFourBillionElementsHoldTheirOwnValues) {
  const TensorShape shape{kBf16, 300, 8, 128};
  const size_t page_bytes = size_t{2} * kPageTokens * shape.token_bytes();
  for (const size_t pool_bytes : {size_t{9} << 28, size_t{17} << 28, size_t{33} << 28}) {
    ExpectMatchesReference({{.q = Random({kBf16, 1, 8, 128}).view(),
                             .position = 300,
                             .k = Random(shape).view(),
                             .v = Random(shape).view(),
                             .scale = 0.1}},
                           0, static_cast<int>(pool_bytes / page_bytes));
  }
}

TEST_P(LargeAttentionTest, BatchesBeyondGridLimitsAreAnsweredWhole) {
  for (const auto& [sequences, heads] : {std::pair{65536, 1}, std::pair{2048, 32}}) {
    const HostTensor& tokens = Random({kBf16, sequences, heads, 8});
    std::vector<reference::Problem> problems(sequences);
    for (int i = 0; i < sequences; ++i)
      problems[i] = {.q = tokens.tokens(i, 1), .k = tokens.tokens(i, 1), .v = tokens.tokens(i, 1)};
    EXPECT_TRUE(Attend(problems, kBf16).o == tokens);
  }
}

RUN_ON(AttentionTest, DevicesAndInstructionSets());
RUN_ON(LargeAttentionTest, Devices());

}  // namespace
}  // namespace shardattn::testing
