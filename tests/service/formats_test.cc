// Compressed caches, and reading tokens back, through real processes.
#include "kernels/reference/reference.h"
#include "tests/support/dtypes.h"
#include "tests/support/group_test.h"

namespace shardattn::testing {
namespace {

constexpr KvFormat kCompressed[] = {KvFormat::kFp8, KvFormat::kQ8, KvFormat::kQ4};

using ServedFormatsTest = GroupTest<3, 100>;

CacheSpec SmallCacheIn(KvFormat format) {
  CacheSpec spec = SmallCache();
  spec.name = Name(format);
  spec.kv_format = format;
  return spec;
}

std::pair<HostTensor, HostTensor> ReadBack(const Cache& cache, const Sequence& sequence, Fetch form,
                                           int position, int tokens) {
  const auto [k_shape, v_shape] = cache.spec().FetchShapes(form, tokens);
  HostTensor k(k_shape);
  HostTensor v(v_shape);
  Must(sequence.Read(0, position, k.mutable_view(),
                     v_shape.dim > 0 ? std::optional(v.mutable_view()) : std::nullopt));
  return {k, v};
}

uint64_t Clamped(const Cache& cache) {
  uint64_t count = 0;
  for (const CacheUsage& shard : Must(cache.Usage())) count += shard.clamped_values;
  return count;
}

TEST_P(ServedFormatsTest, EveryPairOfFormatsAttendsReadsBackAndGoesInAgainUnchanged) {
  constexpr int kTokens = 1100;  // Several pieces.
  const HostTensor q = HostTensor::Random({kBf16, 5, 8, 128}, 1);
  const HostTensor k = HostTensor::Random({kBf16, kTokens, 4, 128}, 2);
  const HostTensor v = HostTensor::Random({kBf16, kTokens, 4, 96}, 3, 1, 1);
  const Client client = Connect();
  for (int pair = 0; pair < 16; ++pair) {
    const Cache cache =
        Must(client.CreateCache({absl::StrCat("c", pair), 1, 4, 128, 96, kBf16, 4096,
                                 static_cast<KvFormat>(pair / 4), static_cast<KvFormat>(pair % 4)}));
    SCOPED_TRACE(absl::StrCat(Name(cache.spec().key_dtype()), " and ", Name(cache.spec().value_dtype())));
    const Sequence sequence = cache.NewSequence("s");
    ASSERT_OK(sequence.Append(0, k.tokens(0, kTokens - 5), v.tokens(0, kTokens - 5)));
    HostTensor out({kBf16, 5, 8, 96}, NAN);
    ASSERT_OK(sequence.Attend(0, q.view(), k.tokens(kTokens - 5, 5), v.tokens(kTokens - 5, 5),
                              out.mutable_view(), {.scale = 0.125}));

    const auto stored = ReadBack(cache, sequence, Fetch::kAsStored, 0, kTokens);
    reference::ErrorMeter meter(kBf16);
    meter.Add(out.view(), reference::Attend({.q = q.view(),
                                             .position = kTokens - 5,
                                             .k = stored.first.view(),
                                             .v = stored.second.view(),
                                             .scale = 0.125})
                              .o);
    EXPECT_TRUE(meter.acceptable()) << meter.error();

    reference::ErrorMeter sent(kBf16);
    sent.Add(ReadBack(cache, sequence, Fetch::k16Bit, 77, 900).first.view(),
             reference::Decode(k.tokens(77, 900)));
    EXPECT_LE(sent.error(), (std::array{0.0, 0.03, 0.007, 0.1}[pair / 4]));

    const Sequence copy = cache.NewSequence("copy");
    ASSERT_OK(copy.Append(0, stored.first.tokens(1, kTokens - 1), stored.second.tokens(1, kTokens - 1)));
    EXPECT_TRUE(ReadBack(cache, copy, Fetch::kAsStored, 0, kTokens - 1) ==
                ReadBack(cache, sequence, Fetch::kAsStored, 1, kTokens - 1));
  }
}

TEST_P(ServedFormatsTest, ALatentGoesInWholeOrInItsTwoParts) {
  const HostTensor rows = HostTensor::Random({kBf16, 230, 1, 576}, 1);
  const Client client = Connect();
  for (const KvFormat format : {KvFormat::kPlain, KvFormat::kFp8}) {
    const Cache cache =
        Must(client.CreateCache({Name(format), 1, 1, 576, 512, kBf16, 1024, format, {}, /*latent=*/true}));
    const Sequence whole = cache.NewSequence("whole");
    ASSERT_OK(whole.Append(0, rows.view(), std::nullopt));
    const auto [rope, latent] = ReadBack(cache, whole, Fetch::kAsStored, 0, 230);
    EXPECT_EQ(rope.Get(64 * 229 + 63), rows.Get(rows.size() - 1));
    const Sequence parts = cache.NewSequence("parts");
    ASSERT_OK(parts.Append(0, rope.view(), latent.view()));
    reference::ErrorMeter meter(kBf16);
    meter.Add(ReadBack(cache, parts, Fetch::k16Bit, 0, 230).first.view(), reference::Decode(rows.view()));
    EXPECT_LE(meter.error(), format == KvFormat::kPlain ? 0 : 0.03);
    EXPECT_THAT(whole.Append(0, rows.view(), latent.view()),
                Fails(StatusCode::kInvalidArgument, "leave v out"));
  }
}

TEST_P(ServedFormatsTest, ClampedValuesAndPagesAreCounted) {
  const Client client = Connect();
  HostTensor k = Rows(1, 0);
  for (const auto& [channel, value] : {std::pair{0, 448}, {1, 480}, {2, 1000}, {3, -1000}})
    k.Set(channel, static_cast<float>(value));
  const Cache fp8 = Must(client.CreateCache(SmallCacheIn(KvFormat::kFp8)));
  const Sequence sequence = fp8.NewSequence("s");
  ASSERT_OK(sequence.Append(0, k.view(), k.view(), {.k_scale = {1}}));
  const HostTensor stored = ReadBack(fp8, sequence, Fetch::k16Bit, 0, 1).first;
  EXPECT_EQ((std::vector{stored.Get(0), stored.Get(1), stored.Get(2), stored.Get(3)}),
            (std::vector<float>{448, 448, 448, -448}));
  EXPECT_EQ(Clamped(fp8), 3);

  k.Set(0, 1e7);
  for (const auto& [format, row_bytes] : {std::pair{KvFormat::kQ8, 68}, {KvFormat::kQ4, 36}}) {
    const Cache cache = Must(client.CreateCache(SmallCacheIn(format)));
    ASSERT_OK(cache.NewSequence("s").Append(0, k.view(), Rows(1, 1).view()));
    EXPECT_EQ(Clamped(cache), 1);
    const std::vector<CacheUsage> shards = Must(cache.Usage());
    ASSERT_EQ(shards.size(), 3);
    EXPECT_EQ(shards[0].used_pages + shards[1].used_pages + shards[2].used_pages, 1);
    EXPECT_EQ(shards[0].page_bytes, 2 * 64 * 2 * row_bytes);
  }
}

TEST_P(ServedFormatsTest, WhatACacheCannotStoreIsRefusedByName) {
  const Client client = Connect();
  const auto invalid = [](const char* text) { return Fails(StatusCode::kInvalidArgument, text); };
  const auto create = [&](int head_dim, int value_dim, KvFormat format, bool latent) {
    return client.CreateCache({"bad", 1, 1, head_dim, value_dim, kBf16, 64, format, {}, latent}).status();
  };
  EXPECT_THAT(create(80, 0, KvFormat::kQ8, false),
              invalid("head_dim is 80; in q8_0 it must be a multiple of 32"));
  EXPECT_THAT(create(64, 80, KvFormat::kQ4, false), invalid("value_dim is 80; in q4_0"));
  EXPECT_THAT(create(72, 0, KvFormat::kFp8, false), invalid("in fp8 it must be a multiple of 16"));
  EXPECT_THAT(create(576, 512, KvFormat::kQ8, true), invalid("not supported in a latent cache"));
  EXPECT_THAT(create(512, 256, KvFormat::kPlain, true), invalid("head_dim - value_dim is 256"));
  EXPECT_THAT(create(576, 512, KvFormat::kPlain, false), invalid("head_dim is 576"));

  const Cache cache = Must(client.CreateCache(SmallCacheIn(KvFormat::kFp8)));
  CacheSpec other = cache.spec();
  other.value_format = KvFormat::kQ4;
  EXPECT_THAT(client.CreateCache(other).status(),
              Fails(StatusCode::kAlreadyExists, "value_format fp8, not q4_0"));
  const Sequence sequence = cache.NewSequence("s");
  const auto append = [&](DType dtype, std::vector<float> scale) {
    return sequence.Append(0, Rows(2, 0, dtype).view(), Rows(2, 0).view(), {.k_scale = std::move(scale)});
  };
  EXPECT_THAT(append(DType::kQ8, {}), invalid("k has dtype q8_0"));
  EXPECT_THAT(append(DType::kFloat8, {}), invalid("k_scale must be given"));
  EXPECT_THAT(append(DType::kFloat8, {1, 1}), invalid("k_scale has 2 values"));
  EXPECT_THAT(append(DType::kScaledFloat8, {}), invalid("the scale of token 0, head 0 of k is 0"));
  for (const float scale : {0.0F, -1.0F, INFINITY, NAN})
    EXPECT_THAT(append(DType::kFloat8, {scale}), invalid("must be finite and positive"));
  EXPECT_EQ(sequence.length(0), 0);

  HostTensor row = Rows(1, 0);
  EXPECT_THAT(sequence.Read(0, 0, row.mutable_view(), row.mutable_view()),
              invalid("reach past the sequence's length"));
  EXPECT_THAT(sequence.Read(0, 0, row.mutable_view(), std::nullopt),
              invalid("or as stored scaled_float8 [1, 1, 64]"));
}

v1::AppendRequest AppendOf(const std::string& cache, int position, const HostTensor& tokens, Epoch epoch) {
  v1::AppendRequest request;
  request.set_cache(cache);
  v1::Entry& entry = *request.add_entries();
  entry.set_sequence("s");
  entry.set_position(position);
  entry.set_tokens(static_cast<int32_t>(tokens.shape().tokens));
  entry.set_length(position + entry.tokens());
  entry.set_epoch(epoch);
  request.set_phase(v1::PHASE_PREFILL);
  *request.mutable_k_shape() = *request.mutable_v_shape() = ShapeProto(tokens.shape());
  request.set_k(Bytes(tokens.view()));
  request.set_v(request.k());
  return request;
}

TEST_P(ServedFormatsTest, NanThatARewriteCutOffNeverReachesTheSum) {
  const auto stub = v1::AttentionService::NewStub(merge_->Channel());
  for (const KvFormat format : kCompressed) {
    Must(Connect().CreateCache(SmallCacheIn(format)));
    HostTensor tokens = Rows(60, NAN);
    tokens.SetTokens(0, Rows(16, 1).view());
    Must(Call(*stub, &AttentionStub::Append, AppendOf(Name(format), 0, tokens, 0)));
    Must(Call(*stub, &AttentionStub::Append, AppendOf(Name(format), 16, Rows(1, 1), 1)));
    for (const int queries : {1, 70}) {
      v1::AttendRequest request = ReadRequest("s", 17, Rows(queries, 0).view());
      request.set_cache(Name(format));
      request.mutable_entries(0)->set_epoch(1);
      request.mutable_lse_format();
      const v1::AttendResponse response = Must(Call(*stub, &AttentionStub::Attend, request));
      EXPECT_NEAR(Floats(response.o())[0], 1, 1e-3) << Name(format);
      EXPECT_NEAR(Floats(response.lse())[0], std::log(17), 1e-5) << Name(format);
    }
  }
}

TEST_P(ServedFormatsTest, AStockStubReadsALongRangeInPiecesAndNeverOneWithAHole) {
  constexpr int kTokens = 30000;
  Must(Connect().CreateCache(SmallCache(kTokens * 2)));
  const auto stub = v1::AttentionService::NewStub(merge_->Channel());
  const HostTensor tokens = HostTensor::Random({kBf16, kTokens, 1, 64}, 1);
  Must(Call(*stub, &AttentionStub::Append, AppendOf("c", 0, tokens, 0)));
  std::string values;
  const auto read = [&](int length, Epoch epoch) {
    v1::ReadRequest request;
    request.set_cache("c");
    request.mutable_entry()->set_sequence("s");
    request.mutable_entry()->set_length(length);
    request.mutable_entry()->set_position(10);
    request.mutable_entry()->set_tokens(kTokens - 20);
    request.mutable_entry()->set_epoch(epoch);
    grpc::ClientContext context;
    const auto stream = stub->Read(&context, request);
    values.clear();
    for (v1::ReadResponse piece; stream->Read(&piece); values += piece.v())
      EXPECT_EQ(piece.first_token() * 128, values.size());
    return wire::FromGrpc(stream->Finish());
  };
  ASSERT_OK(read(kTokens, 0));
  EXPECT_TRUE(values == Bytes(tokens.tokens(10, kTokens - 20)));
  EXPECT_THAT(read(kTokens + 5, 0), Fails(StatusCode::kDataLoss, "[30000, 30005)"));
  EXPECT_EQ(read(kTokens, 1).code(), StatusCode::kDataLoss);
  shards_->Kill();
  EXPECT_EQ(read(kTokens, 0).code(), StatusCode::kUnavailable);
}

RUN_ON(ServedFormatsTest, Devices());

}  // namespace
}  // namespace shardattn::testing
