// Latent attention, fp8 input, and the variants of masks and scores, across shards.
#include <random>

#include "tests/support/dtypes.h"
#include "tests/support/group_test.h"
#include "tests/support/paged_batch.h"

namespace shardattn::testing {
namespace {

constexpr DType kFloat8 = DType::kFloat8;

using FineSpansTest = GroupTest<3, 4>;
using ServedVariantsTest = GroupTest<2, 128>;

// Reads with Q = 0, and returns O and the LSE.
StatusOr<std::pair<float, float>> Uniform(const Sequence& sequence, int position,
                                          const CallOptions& options) {
  HostTensor out = Rows(1, NAN, kFp32);
  float lse = NAN;
  RETURN_IF_ERROR(sequence.AttendAt(0, position, Rows(1, 0).view(), out.mutable_view(), &lse, options));
  return std::pair(out.Get(0), lse);
}

auto Gives(float value, float mass) {
  return ::testing::Pair(::testing::FloatEq(value), ::testing::FloatEq(std::log(mass)));
}

void ExpectMatches(const reference::Problem& problem, const HostTensor& out, const HostTensor& lse,
                   double lse_tolerance = 2e-5) {
  const reference::State exact = reference::Attend(problem);
  const int64_t count = problem.q.shape.tokens;
  reference::ErrorMeter meter(kBf16);
  meter.Add(out.tokens(out.shape().tokens - count, count), exact.o);
  EXPECT_TRUE(meter.acceptable()) << meter.error() << " against a rounding of " << meter.rounding();
  EXPECT_LT(LseError(lse.tokens(out.shape().tokens - count, count), exact.lse), lse_tolerance);
}

float* FloatsOf(HostTensor& tensor) { return static_cast<float*>(tensor.mutable_view().data); }

TEST_P(FineSpansTest, ASinkCountsOnceOverAnyNumberOfShards) {
  const Client client = Connect();
  const Cache cache = Must(client.CreateCache(SmallCache()));
  const Sequence sequence = cache.NewSequence("s");
  EXPECT_THAT(Must(Uniform(sequence, 0, {.sinks = {0}})), Gives(0, 1));
  ASSERT_OK(Store(sequence, 5, 1, Phase::kPrefill));
  EXPECT_THAT(Must(Uniform(sequence, 1, {.sinks = {0}})), Gives(2 / 3.0F, 3));
  EXPECT_THAT(Must(Uniform(sequence, 4, {.window = 2, .sinks = {0}})),
              Gives(2 / 3.0F, 3));  // One key on each of two.
  EXPECT_THAT(Must(Uniform(sequence, 90, {.window = 2, .sinks = {0}})), Gives(0, 1));
}

TEST_P(FineSpansTest, AWindowAndAChunkHoldAcrossShards) {
  const Client client = Connect();
  const Sequence sequence = Must(client.CreateCache(SmallCache())).NewSequence("s");
  HostTensor v = Rows(10, 0);
  for (int position = 0; position < 10; ++position) v.SetRow(position, static_cast<float>(position));
  ASSERT_OK(sequence.Append(0, v.view(), v.view()));
  EXPECT_THAT(Must(Uniform(sequence, 9, {.window = 4})), Gives(7.5, 4));
  EXPECT_THAT(Must(Uniform(sequence, 5, {.causal = false, .window = 4})), Gives(5, 7));
  EXPECT_THAT(Must(Uniform(sequence, 8, {.chunk = 6})), Gives(7, 3));
  EXPECT_THAT(Must(Uniform(sequence, 13, {.window = 4})), Gives(0, 0));
}

TEST(HiddenShardTest, AWindowNeedsNoShardThatItHides) {
  TestServer prefill({"--roles=prefill"});
  const TestServer rest({"--roles=merge,decode", "--prefill_shards=" + prefill.address()});
  const Client client = Must(Client::Connect(rest.address()));
  const Sequence sequence = Must(client.CreateCache(SmallCache())).NewSequence("s");
  ASSERT_OK(Store(sequence, 100, 1, Phase::kPrefill));
  ASSERT_OK(Store(sequence, 8, 2, Phase::kDecode));
  prefill.Kill();
  EXPECT_THAT(Must(Uniform(sequence, 107, {.window = 8})), Gives(2, 8));
  EXPECT_THAT(Uniform(sequence, 107, {.window = 10}).status(), Fails(StatusCode::kUnavailable, "[98, 100)"));
}

TEST_P(FineSpansTest, Float8ScalesCountInPrefillAndDecode) {
  const Client client = Connect();
  HostTensor q = Rows(2, 0);
  HostTensor k = Rows(2, 0, kFloat8);
  HostTensor v = Rows(2, 0, kFloat8);
  q.Set(64, 1);
  k.Set(64, 4);
  v.SetRow(1, 2);
  for (const KvFormat format : {KvFormat::kFp8, KvFormat::kPlain}) {
    const Cache cache = Must(client.CreateCache({Name(format), 1, 1, 64, 64, kBf16, 1024, format}));
    for (const int prompt : {0, 1}) {
      const Sequence sequence = cache.NewSequence("s");
      const CallOptions scales{.scale = 1, .k_scale = {0.25}, .v_scale = {0.5}};
      ASSERT_OK(sequence.Append(0, k.tokens(0, prompt), v.tokens(0, prompt), scales));
      const int rest = 2 - prompt;
      HostTensor out = Rows(rest, NAN, kFp32);
      float lse[2];
      const BatchItem item{&sequence, rest, {}};
      ASSERT_OK(cache.Attend(
          0, {&item, 1},
          {q.tokens(prompt, rest), k.tokens(prompt, rest), v.tokens(prompt, rest), out.mutable_view(), lse},
          scales));
      EXPECT_NEAR(out.Get(out.size() - 1), 0.7311, 1e-4);
      EXPECT_NEAR(lse[rest - 1], 1.3133, 1e-4);
    }
  }
}

TEST_P(ServedVariantsTest, LatentAttentionOfLargeScoresStaysFiniteOnOneShardAndOnTwo) {
  const int batch = on_gpu() ? 64 : 2;
  const HostTensor q = HostTensor::Random({kBf16, batch, 128, 576}, 1, 100);
  const HostTensor rope = HostTensor::Random({kBf16, 256, 1, 64}, 2);
  const HostTensor latent = HostTensor::Random({kBf16, 256, 1, 512}, 3);
  const Client client = Connect();
  const Cache cache =
      Must(client.CreateCache({"c", 1, 1, 576, 512, kBf16, 1024, KvFormat::kPlain, {}, /*latent=*/true}));
  for (const Phase phase : {Phase::kDecode, Phase::kPrefill}) {
    const Sequence sequence = cache.NewSequence("s");
    ASSERT_OK(sequence.Append(0, rope.view(), latent.view(), {.phase = phase}));
    HostTensor out({kBf16, batch, 128, 512}, NAN);
    HostTensor lse(LseShape(out.shape()), NAN);
    const std::vector<BatchItem> items(batch, {&sequence, 1, 255});
    const Tensors tensors{.q = q.view(), .out = out.mutable_view(), .lse = FloatsOf(lse)};
    EXPECT_THAT(cache.Attend(0, items, tensors), Fails(StatusCode::kInvalidArgument, "scale must be given"));
    ASSERT_OK(cache.Attend(0, items, tensors, {.scale = 0.04F}));
    ExpectMatches({.q = q.view(),
                   .position = 255,
                   .k = rope.view(),
                   .v = latent.view(),
                   .scale = 0.04F,
                   .latent = true},
                  out, lse);
  }
}

TEST_P(ServedVariantsTest, Float8InputGivesTheLseOfItsCappedScores) {
  const HostTensor q = HostTensor::Random({kFloat8, 1024, 8, 128}, 1, 20);
  const HostTensor k = HostTensor::Random(q.shape(), 2, 20);
  const HostTensor v = HostTensor::Random(q.shape(), 3, 20);
  const Client client = Connect();
  const Cache cache = Must(client.CreateCache({"c", 1, 8, 128, 128, kBf16, 4096, KvFormat::kFp8}));
  for (const float softcap : {0.0F, 30.0F}) {
    const Sequence sequence = cache.NewSequence("s");
    HostTensor out({kBf16, 1024, 8, 128}, NAN);
    HostTensor lse(LseShape(out.shape()), NAN);
    const BatchItem item{&sequence, 1024, {}};
    ASSERT_OK(cache.Attend(
        0, {&item, 1}, {q.view(), k.view(), v.view(), out.mutable_view(), FloatsOf(lse)},
        {.scale = 0.088F, .softcap = softcap, .q_scale = {0.07F}, .k_scale = {0.3F}, .v_scale = {0.5F}}));
    HostTensor doubled = out;
    for (int64_t i = 0; i < out.size(); ++i) doubled.Set(i, 2 * out.Get(i));
    ExpectMatches(
        LastQueries(
            {.q = q.view(), .k = k.view(), .v = v.view(), .scale = 0.088 * 0.07 * 0.3, .softcap = softcap},
            32),
        doubled, lse, on_gpu() ? 2e-3 : 2e-5);
  }
}

TEST_P(ServedVariantsTest, Float8SumsDoNotDrift) {
  const HostTensor tokens({kFloat8, 131072, 1, 128}, 1.125);
  const Client client = Connect();
  const Sequence sequence =
      Must(client.CreateCache({"c", 1, 1, 128, 128, kBf16, 131072, KvFormat::kFp8})).NewSequence("s");
  ASSERT_OK(sequence.Append(0, tokens.view(), tokens.view(), {.k_scale = {1}, .v_scale = {1}}));
  HostTensor out({kFp32, 40, 1, 128}, NAN);
  ASSERT_OK(sequence.AttendAt(0, 131072, HostTensor({kFloat8, 40, 1, 128}).view(), out.mutable_view(),
                              nullptr, {.q_scale = {1}}));
  EXPECT_NEAR(out.Get(0), 1.125, 1e-3);
}

// The call is large enough to be cut into pieces, each of which gets some rows of the mask.
TEST_P(ServedVariantsTest, EveryCombinationOfVariantsMatchesTheReferenceInARaggedCall) {
  constexpr int kHeads = 12;
  constexpr int kPrompts[] = {300, 70};
  constexpr int kNew[] = {3, 250};
  const HostTensor q = HostTensor::Random({kBf16, 253, kHeads, 64}, 1, 2);
  const HostTensor ks[] = {HostTensor::Random({kBf16, 303, 2, 64}, 2),
                           HostTensor::Random({kBf16, 320, 2, 64}, 3)};
  HostTensor fresh({kBf16, 253, 2, 64});
  fresh.SetTokens(0, ks[0].tokens(300, 3));
  fresh.SetTokens(3, ks[1].tokens(70, 250));
  HostTensor mask({DType::kBits, 253, 1, 250});
  std::generate_n(static_cast<uint8_t*>(mask.mutable_view().data), mask.shape().bytes(), std::mt19937(1));
  std::vector<float> per_head(kHeads);
  for (int head = 0; head < kHeads; ++head) per_head[head] = std::exp2(2.0F - static_cast<float>(head));

  const Client client = Connect();
  const Cache cache = Must(client.CreateCache({"c", 1, 2, 64, 64, kBf16, 2048}));
  for (int variants = 0; variants < 128; ++variants) {
    SCOPED_TRACE(variants);
    const auto has = [&](int bit) { return (variants >> bit) % 2 == 1; };
    const CallOptions options{.causal = !has(0),
                              .window = has(1) ? 90 : 0,
                              .chunk = has(2) ? 100 : 0,
                              .softcap = has(3) ? 2.0F : 0,
                              .alibi_slopes = has(4) ? per_head : std::vector<float>(),
                              .sinks = has(5) ? per_head : std::vector<float>(),
                              .custom_mask = has(6) ? std::optional(mask.view()) : std::nullopt};
    const Sequence sequences[] = {cache.NewSequence("a"), cache.NewSequence("b")};
    for (const int i : {0, 1})
      ASSERT_OK(sequences[i].Append(0, ks[i].tokens(0, kPrompts[i]), ks[i].tokens(0, kPrompts[i])));
    HostTensor out(q.shape(), NAN);
    HostTensor lse(LseShape(out.shape()), NAN);
    const BatchItem batch[] = {{&sequences[0], kNew[0], {}}, {&sequences[1], kNew[1], {}}};
    ASSERT_OK(cache.Attend(
        0, batch, {q.view(), fresh.view(), fresh.view(), out.mutable_view(), FloatsOf(lse)}, options));
    ASSERT_OK(cache.Release(sequences));
    // The first entry, and two stretches of the second.
    for (const auto& [i, first, count] : {std::tuple{0, 0, 3}, {1, 0, 8}, {1, 235, 15}}) {
      const int token = i * kNew[0] + first;
      ExpectMatches({.q = q.tokens(token, count),
                     .position = kPrompts[i] + first,
                     .k = ks[i].view(),
                     .v = ks[i].view(),
                     .scale = 0.125,
                     .causal = options.causal,
                     .window = options.window,
                     .chunk = options.chunk,
                     .softcap = options.softcap,
                     .slopes = options.alibi_slopes,
                     .sinks = options.sinks,
                     .custom_mask = has(6) ? mask.tokens(token, count) : TensorView(),
                     .custom = {kPrompts[i], kPrompts[i] + kNew[i]}},
                    HostTensor::CopyOf(out.tokens(token, count)),
                    HostTensor::CopyOf(lse.tokens(token, count)));
    }
  }
}

TEST_P(ServedVariantsTest, BadVariantsAreRefusedByName) {
  const Client client = Connect();
  const Sequence sequence = Must(client.CreateCache(SmallCache())).NewSequence("s");
  const HostTensor rows = Rows(9, 1);
  const HostTensor narrow({DType::kBits, 9, 1, 8});
  const std::pair<CallOptions, const char*> cases[] = {
      {{.window = -1}, "window is -1"},
      {{.chunk = INT32_MAX}, "chunk is 2147483647"},
      {{.softcap = -30}, "softcap is -30"},
      {{.softcap = NAN}, "softcap is nan"},
      {{.alibi_slopes = {1, 2}}, "alibi_slopes has 2 values, but q has 1 heads"},
      {{.sinks = {INFINITY}}, "sinks[0] is inf"},
      {{.custom_mask = narrow.view()}, "a row of it has 8 bits"},
      {{.custom_mask = rows.view()}, "it must be [9, 1, width] of bits"},
      {{.q_scale = {2}}, "q_scale is given, but q is bfloat16"},
      {{.v_scale = {2}}, "v_scale is given"},
  };
  HostTensor out = Rows(9, NAN);
  for (const auto& [options, text] : cases)
    EXPECT_THAT(sequence.Attend(0, rows.view(), rows.view(), rows.view(), out.mutable_view(), options),
                Fails(StatusCode::kInvalidArgument, text));
  EXPECT_EQ(sequence.length(0), 0);
}

using LongSequenceTest = GroupTest<2, 65536>;

TEST_P(LongSequenceTest, AMillionTokensPrefillInChunksAndDecode) {
  constexpr int kChunk = 16384;
  constexpr int kTokens = 1 << 20;
  const int window = on_gpu() ? 0 : 64;  // A CPU would take an hour over all of it.
  const HostTensor tokens = HostTensor::Random({kBf16, kTokens + 1, 1, 64}, 1, 1, 0.5);
  const Client client = Connect();
  const Sequence sequence = Must(client.CreateCache({"c", 1, 1, 64, 64, kBf16, kTokens})).NewSequence("s");
  for (int position = 0; position <= kTokens; position += kChunk) {
    const int count = position < kTokens ? kChunk : 1;
    const TensorView chunk = tokens.tokens(position, count);
    HostTensor out(chunk.shape, NAN);
    ASSERT_OK(sequence.Attend(0, chunk, chunk, chunk, out.mutable_view(),
                              {.scale = 0.02F, .window = count > 1 ? window : 0}));
    if (position < kTokens - kChunk) continue;
    const TensorView all = tokens.tokens(0, position + count);
    const reference::Problem problem = LastQueries({.q = chunk,
                                                    .position = position,
                                                    .k = all,
                                                    .v = all,
                                                    .scale = 0.02F,
                                                    .window = count > 1 ? window : 0},
                                                   4);
    reference::ErrorMeter meter(kBf16);
    meter.Add(out.tokens(count - problem.q.shape.tokens, problem.q.shape.tokens),
              reference::Attend(problem).o);
    EXPECT_TRUE(meter.acceptable()) << meter.error();
  }
}

RUN_ON(FineSpansTest, Devices());
RUN_ON(ServedVariantsTest, Devices());
RUN_ON(LongSequenceTest, Devices());

}  // namespace
}  // namespace shardattn::testing
