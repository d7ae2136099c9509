// Inputs on which attention kernels are known to go wrong.
#include <cmath>

#include "tests/support/kernel_test.h"

namespace shardattn::testing {
namespace {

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
  for (const DType format : {kBf16, kFp8, DType::kQ8, DType::kQ4}) {
    for (const int queries : kFewAndMany) {
      SCOPED_TRACE(absl::StrCat(Name(format), " with ", queries, " queries"));
      const float value = format == DType::kQ8 ? 127 : 1;  // Each is stored exactly.
      const PoolOptions pool{.key_dtype = format, .value_dtype = format};
      reference::Problem problem = Uniform(queries, 17, value);
      ExpectRow(Attend({problem}, kFp32, 0, pool), 0, value, 17);
      problem.position = 100;
      problem.key_positions = {{3, 9}, {20, 22}, {60, 69}};
      ExpectRow(Attend({problem}, kFp32, 0, pool), 0, value, 17);
    }
  }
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
  const HostTensor& k = Random({kBf16, 512, 2, 256}, 0x1p38);
  const HostTensor& v = Random(k.shape(), 0x1p38);
  for (const auto& [keys, values] : {std::pair{kBf16, kBf16},
                                     {kFp8, kFp8},
                                     {kBf16, kFp8},
                                     {DType::kQ8, kBf16},
                                     {DType::kQ4, DType::kQ8}}) {
    for (const auto& [queries, workers] : {std::pair{2, 1}, {2, 2}, {2, 8}, {10, 1}, {10, 8}}) {
      SCOPED_TRACE(absl::StrCat(Name(keys), " and ", Name(values), " with ", queries, " queries"));
      Rig rig(device(), options(workers));
      PagedBatch batch(rig,
                       {{.q = Random({kBf16, queries, 8, 256}, 0x1p38).view(),
                         .position = 500,
                         .k = k.view(),
                         .v = v.view()}},
                       {.key_dtype = keys, .value_dtype = values});
      const PagedBatch::Errors errors = batch.Compare(batch.Attend(kBf16));
      EXPECT_TRUE(errors.o.acceptable()) << errors.o.error();
      EXPECT_LT(errors.lse, LseTolerance(batch));
    }
  }
}

TEST_P(AttentionTest, NarrowingSaturates) { EXPECT_EQ(Attend({Uniform(1, 3, 1e6)}, kFp16).o.Get(0), 65504); }

TEST_P(AttentionTest, ANanOrAnOverflowSpoilsItsRowAndNoOtherSequence) {
  int queries = 0;
  const auto spoilt = [&](float query, float key, float value, int keys) {
    HostTensor& k = Filled(keys, 0);
    HostTensor& v = Filled(keys, 1);
    k.SetRow(keys - 1, key);
    v.SetRow(keys - 1, value);
    if (value == 3e38F) v.SetRow(keys - 2, value);
    return reference::Problem{
        .q = Filled(queries, query).view(), .position = keys, .k = k.view(), .v = v.view()};
  };
  for (const DType out : {kFp32, kBf16, DType::kScaledInt16}) {
    for (const auto& [count, workers] : {std::pair{1, 1}, {1, 16}, {70, 1}, {70, 16}}) {
      queries = count;
      const StateTensors state =
          Attend({spoilt(1, NAN, 1, 1), spoilt(1, NAN, 1, 129), spoilt(NAN, 1, 1, 200),
                  spoilt(1e30, 1e30, 1, 200), spoilt(1e30, -1e30, 1, 1), spoilt(1e30, -1e30, 1, 256),
                  spoilt(0, 0, NAN, 200), spoilt(0, 0, 3e38F, 200), Uniform(queries, 200, 2)},
                 out, workers);
      const std::vector<double> o = reference::Decode(state.o.view());
      for (int row = 0; row < 8 * queries; ++row)
        EXPECT_TRUE(std::isnan(o[row * kDim])) << Name(out) << " row " << row;
      for (int row = 0; row < 6 * queries; ++row)
        EXPECT_TRUE(std::isnan(state.lse.Get(row))) << Name(out) << " row " << row;
      EXPECT_NEAR(o.back(), 2, 1e-6);
    }
  }
}

TEST_P(AttentionTest, AnOverflowEarlyOrLateInARunSpoilsItsRow) {
  for (const auto& [dtype, query, key] : {std::tuple{kBf16, 1e30F, -1e30F},
                                          {kBf16, 0x1p100F, -0x1p40F},
                                          {kBf16, 0x1p20F, -0x1p120F},
                                          {kBf16, 1.0F, -INFINITY},
                                          {kFp16, 1.0F, -INFINITY}}) {
    for (const auto& [keys, place] : {std::pair{2048, 1500}, {100, 0}}) {
      HostTensor& k = Filled(keys, 0, dtype);
      k.Set(place * kDim, key);
      if (std::isinf(key)) SetMinusInfinity(k, place * kDim);
      for (const DType values : {dtype, DType::kQ8}) {
        const StateTensors state = Attend({{.q = Filled(70, query, dtype).view(),
                                            .position = keys,
                                            .k = k.view(),
                                            .v = Filled(keys, 1, dtype).view()}},
                                          kFp32, /*workers=*/1, {.value_dtype = values, .poison = false});
        EXPECT_TRUE(std::isnan(state.lse.Get(69)))
            << query << " times " << key << " at " << place << " with " << Name(values);
      }
    }
  }
}

TEST_P(AttentionTest, AQueryWhoseProductsAreAllMinusInfinityDoesNotPassForEmpty) {
  for (const DType dtype : {kBf16, kFp16}) {
    HostTensor& q = Filled(70, 1, dtype);
    SetMinusInfinity(q, 70 * kDim - 1);
    const TensorView ones = Filled(128, 1, dtype).view();
    for (const DType format : {dtype, kFp8}) {
      const StateTensors state =
          Attend({{.q = q.view(), .position = 128, .k = ones, .v = ones, .scale = 0.125}}, kFp32,
                 /*workers=*/1, {.key_dtype = format, .value_dtype = format, .poison = false});
      EXPECT_TRUE(std::isnan(state.lse.Get(69))) << Name(dtype) << " on " << Name(format);
      EXPECT_FALSE(std::isnan(state.lse.Get(68))) << Name(dtype) << " on " << Name(format);
    }
  }
}

TEST_P(AttentionTest, ScoresThatKeepRisingAtAnyPaceStayAccurate) {
  for (const DType dtype : {kBf16, kFp16}) {
    for (const float pace : {0.002F, 0.02F, 0.03F, 2.0F}) {
      HostTensor& q = Random({dtype, 70, 1, kDim}, 0.1);
      HostTensor& k = Random({dtype, 1000, 1, kDim});
      for (int row = 0; row < 70; ++row) q.Set(row * kDim, pace);
      for (int key = 0; key < 1000; ++key) k.Set(key * kDim, static_cast<float>(key));
      SCOPED_TRACE(pace);
      ExpectMatchesReference({{.q = q.view(), .position = 930, .k = k.view(), .v = Random(k.shape()).view()}},
                             /*workers=*/1);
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
    const reference::Problem problem = Uniform(33, keys, 60000, kFp16);
    for (const DType format : {kFp16, kFp8, DType::kQ8, DType::kQ4}) {
      for (const auto& [queries, workers] : {std::pair{1, 1}, {1, 0}, {33, 1}}) {
        if (!on_gpu() && (queries > 1 || keys > 65536) && format != kFp16) continue;
        Rig rig(device(), options(workers));
        PagedBatch batch(rig, {LastQueries(problem, queries)}, {.key_dtype = format, .value_dtype = format});
        const float stored = batch.Read(0, /*as_stored=*/false)[1].Get(0);
        EXPECT_NEAR(stored, 60000, IsBlocks(format) ? 32 : 0);
        SCOPED_TRACE(absl::StrCat(Name(format), " with ", queries, " queries"));
        const StateTensors state = batch.Attend(kFp16);
        for (int channel = 0; channel < kDim; ++channel) ASSERT_EQ(state.o.Get(channel), stored);
        EXPECT_NEAR(state.lse.Get(0), std::log(keys), 5e-5);
      }
    }
  }
}

TEST_P(LargeAttentionTest, Float16ErrorDoesNotGrowWithLength) {
  const HostTensor& k = Random({kFp16, 262144, 1, kDim});
  const HostTensor& v = Random(k.shape());
  for (const DType format : {kFp16, kFp8, DType::kQ8, DType::kQ4}) {
    for (const int heads : {32, 64}) {
      if (!on_gpu() && (heads == 32 || format != kFp16)) continue;
      SCOPED_TRACE(absl::StrCat(Name(format), " with ", heads, " heads"));
      const HostTensor& q = Random({kFp16, 1, heads, kDim});
      const auto error = [&](int keys, int workers) {
        return ExpectMatchesReference({{.q = q.view(),
                                        .position = keys,
                                        .k = k.tokens(0, keys),
                                        .v = v.tokens(0, keys),
                                        .scale = 0.125}},
                                      workers, {.key_dtype = format, .value_dtype = format});
      };
      const double short_error = error(1024, 0);
      EXPECT_LT(error(65536, 0), 1.1 * short_error);
      EXPECT_LT(error(262144, 1), 1.1 * short_error);
    }
  }
}

TEST_P(LargeAttentionTest, ManyTinyFloat16ProbabilitiesStillCount) {
  constexpr int kKeys = 262144;
  HostTensor& k = Filled(kKeys, 0, kFp16);
  HostTensor& v = Filled(kKeys, 1000, kFp16);
  for (int key = 0; key < kPageTokens; key += 16) {  // Against these, every other key weighs 1.5e-8.
    k.Set(int64_t{key} * kDim, 18);
    v.SetRow(key, 0);
  }
  const double tail = (kKeys - 4) * std::exp(-18.0);
  for (const int queries : kFewAndMany) {
    const StateTensors state = Attend(
        {{.q = Filled(queries, 1, kFp16).view(), .position = kKeys, .k = k.view(), .v = v.view()}}, kFp32, 1);
    EXPECT_NEAR(state.o.Get(0), 1000 * tail / (4 + tail), 1e-3);
  }
}

TEST_P(LargeAttentionTest, PagesPastFourBillionElementsHoldTheirOwnValues) {
  const TensorShape shape{kBf16, 300, 8, 128};
  const size_t page_bytes = size_t{2} * kPageTokens * shape.token_bytes();
  for (const size_t pool_bytes : {size_t{9} << 28, size_t{17} << 28, size_t{33} << 28}) {
    const reference::Problem problem{.q = Random({kBf16, 40, 8, 128}).view(),
                                     .position = 300,
                                     .k = Random(shape).view(),
                                     .v = Random(shape).view(),
                                     .scale = 0.1};
    ExpectMatchesReference({problem, LastQueries(problem, 1)}, 0,
                           {.min_pages = static_cast<int>(pool_bytes / page_bytes)});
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
RUN_ON(LargeAttentionTest, DevicesAndKernels());

}  // namespace
}  // namespace shardattn::testing
