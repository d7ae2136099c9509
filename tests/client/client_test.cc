// The C++ library against real processes.
#include <cmath>
#include <filesystem>
#include <thread>

#include "kernels/reference/reference.h"
#include "tests/support/dtypes.h"
#include "tests/support/group_test.h"
#include "tests/support/rig.h"

namespace shardattn::testing {
namespace {

using ClientTest = GroupTest<2, 100>;

TEST_P(ClientTest, ALargeCallInPiecesMatchesTheReferenceOnEitherTransport) {
  constexpr int kTokens = 500;
  const HostTensor q = HostTensor::Random({kBf16, kTokens, 24, 192}, 1);
  const HostTensor k = HostTensor::Random({kBf16, kTokens, 8, 192}, 2);
  const HostTensor v = HostTensor::Random({kBf16, kTokens, 8, 128}, 3, 1, 1);
  const reference::State exact =
      reference::Attend({.q = q.view(), .k = k.view(), .v = v.view(), .scale = 1 / std::sqrt(192)});
  for (const bool shared_memory : {false, true}) {
    const Client client = Connect({.shared_memory = shared_memory});
    const Cache cache = Must(client.CreateCache({"c", 1, 8, 192, 128, kBf16, 4096}));
    const Sequence sequence = cache.NewSequence("s");
    HostTensor out({kBf16, kTokens, 24, 128}, NAN);
    std::vector<float> lse(exact.lse.size());
    const BatchItem item{&sequence, kTokens, {}};
    ASSERT_OK(cache.Attend(0, {&item, 1}, {q.view(), k.view(), v.view(), out.mutable_view(), lse.data()},
                           {.lse_format = {LseBase::kTwo, LseLayout::kHeadsTokens}}));
    reference::ErrorMeter meter(kBf16);
    meter.Add(out.view(), exact.o);
    EXPECT_TRUE(meter.acceptable()) << meter.error();
    for (int row = 0; row < kTokens * 24; ++row)
      ASSERT_NEAR(lse[row % 24 * kTokens + row / 24] * std::log(2), exact.lse[row], 1e-4);
    EXPECT_EQ(sequence.length(0), kTokens);
  }
}

TEST_P(ClientTest, Float32InputIsRoundedToTheCachesTypeAndSaturates) {
  const Client client = Connect();
  const Sequence sequence =
      Must(client.CreateCache({"c", 1, 1, 64, 0, DType::kFloat16, 64})).NewSequence("s");
  HostTensor v = Rows(2, 1.0001, kFp32);
  v.Set(1, 1e6);
  HostTensor out = Rows(2, NAN, kFp32);
  ASSERT_OK(sequence.Attend(0, Rows(2, 0, kFp32).view(), v.view(), v.view(), out.mutable_view()));
  EXPECT_EQ(out.Get(0), 1);
  EXPECT_EQ(out.Get(1), 65504);
}

TEST_P(ClientTest, RowsWithoutKeysAreEmptyAndEntriesWithoutQueriesAreSkipped) {
  const Client client = Connect();
  const Cache cache = Must(client.CreateCache(SmallCache()));
  const Sequence five = cache.NewSequence("five");
  const Sequence none = cache.NewSequence("none");
  const Sequence many = cache.NewSequence("many");
  ASSERT_OK(Store(five, 5, 2));
  ASSERT_OK(Store(many, 300, 3));
  HostTensor out = Rows(3, NAN, kFp32);
  float lse[3];
  const BatchItem batch[] = {{&five, 1, 5}, {&many, 0, 0}, {&none, 1, 0}, {&none, 0, 0}, {&many, 1, 299}};
  ASSERT_OK(cache.Attend(0, batch, {.q = Rows(3, 0).view(), .out = out.mutable_view(), .lse = lse}));
  EXPECT_THAT((std::vector{out.Get(0), out.Get(64), out.Get(128)}),
              ::testing::Pointwise(::testing::FloatEq(), {2.0F, 0.0F, 3.0F}));
  EXPECT_THAT(lse, ::testing::Pointwise(::testing::FloatEq(), {std::log(5.0F), -INFINITY, std::log(300.0F)}));
  EXPECT_OK(cache.Attend(0, {}, {.q = Rows(0, 0).view(), .out = Rows(0, 0).mutable_view()}));
}

TEST_P(ClientTest, TheLargestBatchIsAnsweredWholeAndALargerOneIsRefused) {
  constexpr int kSequences = 65536;
  const Client client = Connect();
  const Cache cache = Must(client.CreateCache({"c", 1, 1, 8, 8, kBf16, int64_t{kSequences} * kPageTokens}));
  std::vector<Sequence> sequences;
  std::vector<BatchItem> batch;
  sequences.reserve(kSequences);
  batch.reserve(kSequences + 1);
  for (int i = 0; i < kSequences; ++i)
    batch.push_back({&sequences.emplace_back(cache.NewSequence("s")), 1, 0});
  const HostTensor tokens = HostTensor::Random({kBf16, kSequences, 1, 8}, 1);
  HostTensor out(tokens.shape(), NAN);
  ASSERT_OK(cache.Attend(0, batch, {tokens.view(), tokens.view(), tokens.view(), out.mutable_view()}));
  EXPECT_TRUE(out == tokens);
  batch.push_back({sequences.data(), 0, 0});
  EXPECT_THAT(cache.Attend(0, batch, {.q = tokens.view(), .out = out.mutable_view()}),
              Fails(StatusCode::kInvalidArgument, "from 0 to 65536"));
  EXPECT_OK(cache.Release(sequences));
}

TEST_P(ClientTest, BlockingAndAsynchronousCallsFromManyThreadsShareAClient) {
  const Client client = Connect({.connections = 2});
  const Cache cache = Must(client.CreateCache(SmallCache(8192)));
  std::vector<std::jthread> threads(6);
  for (size_t thread = 0; thread < threads.size(); ++thread) {
    threads[thread] = std::jthread([&, thread] {
      const Sequence sequence = cache.NewSequence("s");
      const auto value = static_cast<float>(thread);
      const HostTensor q = Rows(1, 0);
      for (int step = 0; step < 20; ++step) {
        ASSERT_OK(Store(sequence, 20, value));
        const BatchItem item{&sequence, 1, 1000};
        std::vector<HostTensor> outs(4, Rows(1, NAN, kFp32));
        std::vector<std::future<Status>> calls;
        calls.reserve(outs.size());
        for (HostTensor& out : outs)
          calls.push_back(cache.AttendAsync(0, {&item, 1}, {.q = q.view(), .out = out.mutable_view()}));
        for (auto& call : calls) EXPECT_OK(call.get());
        for (const HostTensor& out : outs) EXPECT_FLOAT_EQ(out.Get(0), value);
      }
    });
  }
}

TEST_P(ClientTest, AWriteThatFailsHalfwayLeavesTheSequenceAsItWas) {
  const Client client = Connect();
  const Sequence sequence = Must(client.CreateCache(SmallCache(192))).NewSequence("s");
  ASSERT_OK(Store(sequence, 10, 1));
  // One shard has room for [100, 200). The other has none for [10, 100) and [200, 300).
  EXPECT_THAT(Store(sequence, 290, 50, Phase::kPrefill), Fails(StatusCode::kResourceExhausted, "is full"));
  EXPECT_EQ(sequence.length(0), 10);
  EXPECT_FLOAT_EQ(Must(Mean(sequence)), 1);
  ASSERT_OK(Store(sequence, 110, 13, Phase::kPrefill));
  EXPECT_FLOAT_EQ(Must(Mean(sequence)), 12);
}

RUN_ON(ClientTest, Devices());

TEST(ClientInputTest, BadInputIsRefusedByNameAndChangesNothing) {
  const TestServer server;
  const Client client = Must(Client::Connect(server.address()));
  const Cache cache = Must(client.CreateCache(SmallCache()));
  const Sequence sequence = cache.NewSequence(std::string(1000, '\xff'));
  const Sequence foreign = Must(client.CreateCache({"other", 2, 1, 64, 64, kBf16, 64})).NewSequence("s");
  ASSERT_OK(Store(sequence, 4, 1));
  const HostTensor one = Rows(1, 5);
  HostTensor out = Rows(1, 0);
  const Tensors all{one.view(), one.view(), one.view(), out.mutable_view()};
  const auto refused = [](const char* text) { return Fails(StatusCode::kInvalidArgument, text); };
  const auto attend = [&](const std::vector<BatchItem>& batch, const Tensors& tensors) {
    return cache.Attend(0, batch, tensors);
  };

  EXPECT_THAT(sequence.Append(2, one.view(), one.view()), refused("layer is 2"));
  EXPECT_THAT(sequence.Append(0, one.view(), Rows(2, 5).view()), refused("v has 2 tokens"));
  EXPECT_THAT(sequence.Append(0, Rows(1, 5, DType::kFloat16).view(), one.view()),
              refused("k has dtype float16"));
  EXPECT_THAT(sequence.Append(0, {one.shape(), nullptr}, one.view()), refused("k has no data"));
  EXPECT_THAT(sequence.Attend(0, one.view(), one.view(), one.view(), Rows(2, 0).mutable_view()),
              refused("out is [2, 1, 64]"));
  EXPECT_THAT(attend({{&sequence, 1, 3}}, all), refused("goes on at 4"));
  EXPECT_THAT(attend({{&foreign, 1, {}}}, all), refused("not a sequence of cache"));
  EXPECT_THAT(attend({{&sequence, 1, {}}}, {.q = one.view(), .out = out.mutable_view()}),
              refused("needs a position"));
  EXPECT_THAT(attend({{&sequence, 1, {}}, {&sequence, 0, {}}}, all),
              Fails(StatusCode::kFailedPrecondition, "being written"));
  EXPECT_FALSE(
      attend({{&sequence, 1, {}}}, {.k = one.view(), .v = one.view(), .gpu = GpuStream{.device = 99}}).ok());
  EXPECT_THAT(client.CreateCache({"odd", 1, 1, 60, 0, kBf16, 64}).status(), refused("head_dim is 60"));
  EXPECT_THAT(client.OpenCache("a\nb").status(), Fails(StatusCode::kNotFound, "no cache \"a\\nb\""));

  ASSERT_OK(Store(sequence, 4, 3));
  EXPECT_FLOAT_EQ(Must(Mean(sequence)), 2);
  EXPECT_EQ(Must(client.ListCaches()).size(), 2);
}

TEST(ClientInputTest, ConnectingToAnythingButAMergeServiceFails) {
  TestServer shard({"--roles=decode"});
  const std::string address = shard.address();
  EXPECT_THAT(Client::Connect(address).status(),
              Fails(StatusCode::kUnimplemented, "no merge service answers at " + address));
  shard.Kill();
  EXPECT_THAT(Client::Connect(address).status(),
              Fails(StatusCode::kUnavailable, "no merge service answers at " + address));
}

TEST(ClientLifeTest, ClosingAClientCancelsItsCallsAndFailsLaterOnes) {
  const TestServer server;
  std::optional<Client> client = Must(Client::Connect(server.address()));
  const Cache cache = Must(client->CreateCache(SmallCache()));
  const Sequence sequence = cache.NewSequence("s");
  ASSERT_OK(Store(sequence, 1, 1));
  server.Freeze();
  const HostTensor one = Rows(1, 1);
  const BatchItem item{&sequence, 1, {}};
  std::future<Status> call = cache.AttendAsync(0, {&item, 1}, {.k = one.view(), .v = one.view()});
  client.reset();
  EXPECT_EQ(call.get().code(), StatusCode::kCancelled);
  EXPECT_THAT(Store(sequence, 1, 1), Fails(StatusCode::kCancelled, "closed"));
  EXPECT_EQ(sequence.length(0), 1);
}

TEST(ClientLifeTest, ARegionIsSharedOverAUnixSocketAndEndsWithItsConnection) {
  const TestServer server({absl::StrCat("--listen=unix:", ::testing::TempDir(), "shardattn-", getpid())});
  const auto regions = [&] {
    int count = 0;
    for (const auto& file :
         std::filesystem::directory_iterator(absl::StrCat("/proc/", server.process().pid(), "/fd"))) {
      std::error_code closed;
      count += std::filesystem::read_symlink(file, closed).string().starts_with("/memfd:shardattn") ? 1 : 0;
    }
    return count;
  };
  for (const bool shared_memory : {false, true}) {
    const Client client = Must(Client::Connect(server.address(), {.shared_memory = shared_memory}));
    const Sequence sequence = Must(client.CreateCache(SmallCache())).NewSequence("s");
    ASSERT_OK(Store(sequence, 3, 2));
    EXPECT_FLOAT_EQ(Must(Mean(sequence)), 2);
    EXPECT_EQ(regions(), shared_memory ? 1 : 0);
  }
  EXPECT_TRUE(Eventually([&] { return regions() == 0; }));
}

}  // namespace
}  // namespace shardattn::testing
