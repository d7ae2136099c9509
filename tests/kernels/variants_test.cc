// Latent attention, fp8 input, and the variants of masks and scores, with answers that are known.
#include "tests/support/kernel_test.h"

namespace shardattn::testing {
namespace {

class VariantsTest : public KernelTest {
 protected:
  // Q is 0 and V is its position, so O is the mean of the visible positions.
  reference::Problem Positions(int position, int queries, int keys) {
    reference::Problem problem = Uniform(queries, keys, 0);
    HostTensor& v = Filled(keys, 0);
    for (int key = 0; key < keys; ++key) v.SetRow(key, static_cast<float>(key));
    problem.v = v.view();
    problem.position = position;
    return problem;
  }
};
using LargeVariantsTest = VariantsTest;

TEST_P(VariantsTest, AWindowCountsTheQuerysOwnToken) {
  for (const int queries : kFewAndMany) {
    reference::Problem problem = Positions(9, queries, 200);
    problem.window = 4;
    const StateTensors behind = Attend({problem});
    problem.causal = false;
    const StateTensors around = Attend({problem});
    for (int row = 0; row < queries; ++row) {
      ExpectRow(behind, row, 7.5F + row, 4);
      ExpectRow(around, row, 9.0F + row, 7);
    }
  }
}

TEST_P(VariantsTest, AChunkHidesAllBeforeIt) {
  for (const int queries : kFewAndMany) {
    reference::Problem problem = Positions(97, queries, 200);
    problem.chunk = 48;
    const StateTensors state = Attend({problem});
    for (int query = 97; query < 97 + queries; ++query)
      ExpectRow(state, query - 97, query - query % 48 / 2.0F, query % 48 + 1);
  }
}

TEST_P(VariantsTest, ACustomMaskReplacesTheRuleOverTheNewTokensOnly) {
  for (const int queries : {3, 70}) {
    // Each query sees the last new token, and not itself.
    reference::Problem problem = Positions(100, queries, 100 + queries);
    HostTensor mask({DType::kBits, queries, 1, queries});
    for (int row = 0; row < queries; ++row)
      static_cast<uint8_t*>(mask.mutable_view().data)[(row + 1) * mask.shape().token_bytes() - 1] =
          1 << (queries - 1) % 8;
    problem.custom_mask = mask.view();
    problem.custom = {100, 100 + queries};
    problem.window = 2;
    const StateTensors state = Attend({problem});
    ExpectRow(state, 0, (99 + 99 + queries) / 2.0F, 2);
    for (int row = 1; row < queries; ++row) ExpectRow(state, row, 99.0F + queries, 1);
  }
}

// A GPU keeps copies of masks, in memory that these make it reuse and outgrow.
TEST_P(VariantsTest, EachCallGetsItsOwnMaskWhateverItsSize) {
  Rig rig(device(), options());
  int seen = 0;
  for (const int queries : {8, 8, 3000, 3000, 4200, 8}) {
    reference::Problem problem = Uniform(queries, 8, 1);
    HostTensor mask({DType::kBits, queries, 1, queries});
    ++seen;
    for (int row = 0; row < queries; ++row)
      static_cast<uint8_t*>(mask.mutable_view().data)[row * mask.shape().token_bytes()] = (1 << seen) - 1;
    problem.position = 0;
    problem.custom_mask = mask.view();
    problem.custom = {0, queries};
    const StateTensors state = PagedBatch(rig, {problem}).Attend(kFp32);
    for (const int row : {0, queries - 1}) ExpectRow(state, row, 1, seen);
  }
}

TEST_P(VariantsTest, ASinkCountsOnceHoweverTheKeysAreSplit) {
  for (const int queries : kFewAndMany) {
    for (const int workers : {1, 16}) {
      std::vector problems{Uniform(queries, 2, 1), Uniform(queries, 0, 1), Uniform(queries, 999, 1)};
      problems[0].sinks = {0};
      const StateTensors state = Attend(problems, kFp32, workers);
      ExpectRow(state, 0, 2 / 3.0F, 3);
      ExpectRow(state, queries, 0, 1);
      ExpectRow(state, 2 * queries, 0.999F, 1000);
    }
  }
}

TEST_P(VariantsTest, AMergeAddsEachHeadsSinkOnce) {
  const auto state = [](float value, float lse) {
    return StateTensors{HostTensor({kFp32, 1, 2, kDim}, value), HostTensor({kFp32, 1, 2, 1}, lse)};
  };
  const float sinks[] = {0, -INFINITY};
  const TensorShape shape{kFp32, 1, 2, kDim};
  Rig rig(device(), options());
  const StateTensors merged = rig.Merge({state(0, -INFINITY), state(1, 0), state(1, 0)}, shape, kFp32, sinks);
  ExpectRow(merged, 0, 2 / 3.0F, 3);
  ExpectRow(merged, 1, 1, 2);
  const StateTensors alone = rig.Merge({}, shape, kFp32, sinks);
  ExpectRow(alone, 0, 0, 1);
  ExpectRow(alone, 1, 0, 0);
}

TEST_P(VariantsTest, LatentSplitsOfLargeScoresStayFinite) {
  const HostTensor& rope = Random({kBf16, 256, 1, 64});
  const HostTensor& latent = Random({kBf16, 256, 1, 512});
  const int batch = on_gpu() ? 64 : 1;
  std::vector<reference::Problem> problems;
  problems.reserve(batch);
  for (int i = 0; i < batch; ++i)
    problems.push_back({.q = Random({kBf16, 1, 128, 576}, 100).view(),
                        .position = 255,
                        .k = rope.view(),
                        .v = latent.view(),
                        .scale = 1 / 24.0F,
                        .latent = true});
  for (const DType format : {kBf16, kFp8}) {
    for (const int workers : {1, 0}) ExpectMatchesReference(problems, workers, {.value_dtype = format});
    for (const int splits : {2, 8})
      ExpectMatchesReference({problems[0]}, 4 * splits, {.value_dtype = format});
  }
}

TEST_P(VariantsTest, AFloat8LatentMayHaveScalesOfAnySize) {
  constexpr int kKeys = 300;
  for (const float size : {1e-17F, 1.0F, 1e20F}) {
    HostTensor& latent = Random({kBf16, kKeys, 1, kMaxLatentDim}, size);
    for (int channel = 0; channel < kMaxLatentDim; ++channel)
      latent.Set(150 * kMaxLatentDim + channel, 1e-15F);
    SCOPED_TRACE(size);
    ExpectMatchesReference({{.q = Random({kBf16, 2, 16, kMaxLatentDim + kMaxRopeDim}, 1 / size).view(),
                             .position = kKeys,
                             .k = Random({kBf16, kKeys, 1, kMaxRopeDim}, size).view(),
                             .v = latent.view(),
                             .scale = 0.04,
                             .latent = true}},
                           /*workers=*/1, {.value_dtype = kFp8});
  }
}

TEST_P(VariantsTest, Float8InputHasTheLseOfItsCappedScoresAndHalvesMergeToTheWhole) {
  const int queries = on_gpu() ? 1024 : 16;
  const PoolOptions pool{.dtype = kBf16, .key_dtype = kFp8, .value_dtype = kFp8, .scales = {{0.3F, 0.7F}}};
  for (const double softcap : {0, 30}) {
    reference::Problem whole{.q = Random({DType::kFloat8, queries, 8, 128}, 20).view(),
                             .position = 1024 - queries,
                             .k = Random({DType::kFloat8, 1024, 8, 128}, 20).view(),
                             .v = Random({DType::kFloat8, 1024, 8, 128}, 20).view(),
                             .scale = 0.088F,
                             .softcap = softcap,
                             .q_scales = std::vector(8, 0.07F)};
    std::vector<StateTensors> halves;
    for (const int first : {0, 512}) {
      reference::Problem half = whole;
      half.k = SliceTokens(whole.k, first, 512);
      half.v = SliceTokens(whole.v, first, 512);
      half.key_positions = {{first, first + 512}};
      halves.push_back(Attend({half}, kFp32, 0, pool));
    }
    Rig rig(device(), options());
    PagedBatch batch(rig, {whole}, pool);
    for (const StateTensors& state : {batch.Attend(kBf16), rig.Merge(halves, kBf16)}) {
      const PagedBatch::Errors errors = batch.Compare(state, 64);
      EXPECT_TRUE(errors.o.acceptable()) << errors.o.error();
      EXPECT_LT(errors.lse, LseTolerance(batch));
    }
  }
}

TEST_P(VariantsTest, Float8ScalesCountOnEveryPath) {
  for (const DType format : {kFp8, kBf16}) {
    for (const DType q_dtype : {kBf16, DType::kFloat8}) {
      for (const int queries : kFewAndMany) {
        HostTensor q({q_dtype, queries, 1, 128});
        HostTensor k({DType::kFloat8, 2, 1, 128});
        HostTensor v(k.shape());
        for (int row = 0; row < queries; ++row) q.Set(row * 128, 1);
        k.Set(128, 4);
        v.SetRow(1, 2);
        const StateTensors state =
            Attend({{.q = q.view(), .position = 1, .k = k.view(), .v = v.view()}}, kFp32, 0,
                   {.dtype = kBf16, .key_dtype = format, .value_dtype = format, .scales = {{0.25F, 0.5F}}});
        EXPECT_NEAR(state.o.Get(0), 0.7311, 1e-4);
        EXPECT_NEAR(state.lse.Get(0), 1.3133, 1e-4);
      }
    }
  }
}

TEST_P(LargeVariantsTest, Float8SumsDoNotDrift) {
  const HostTensor tokens({DType::kFloat8, 131072, 1, 128}, 1.125);
  for (const int queries : {1, 33}) {
    const HostTensor q({DType::kFloat8, queries, 1, 128});
    const StateTensors state =
        Attend({{.q = q.view(), .position = 131072, .k = tokens.view(), .v = tokens.view()}}, kFp32,
               /*workers=*/1, {.dtype = kBf16, .key_dtype = kFp8, .value_dtype = kFp8, .scales = {{1, 1}}});
    EXPECT_NEAR(state.o.Get(0), 1.125, 1e-3);
  }
}

TEST_P(LargeVariantsTest, LongLatentSumsDoNotDrift) {
  const int keys = on_gpu() ? 70000 : 3000;
  const reference::Problem problem{.q = Random({kFp16, 1, 16, 576}).view(),
                                   .position = keys,
                                   .k = Random({kFp16, keys, 1, 64}).view(),
                                   .v = Random({kFp16, keys, 1, 512}, 1, 1).view(),
                                   .scale = 0.04F,
                                   .latent = true};
  for (const DType format : {kFp16, kFp8})
    ExpectMatchesReference({problem}, /*workers=*/1, {.value_dtype = format});
}

RUN_ON(VariantsTest, DevicesAndInstructionSets());
RUN_ON(LargeVariantsTest, DevicesAndKernels());

}  // namespace
}  // namespace shardattn::testing
