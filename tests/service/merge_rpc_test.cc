// MergeService.Merge, with states in the conventions of other producers.
#include <cmath>

#include "kernels/reference/reference.h"
#include "shardattn/v1/merge.grpc.pb.h"
#include "tests/support/backends.h"
#include "tests/support/dtypes.h"
#include "tests/support/servers.h"

namespace shardattn::testing {
namespace {

// Large enough for a server with a GPU to merge there.
constexpr TensorShape kShape{kFp32, 4, 4, 16384};

class MergeRpcTest : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (!IsSkipped()) server_.emplace(std::vector<std::string>{"--roles=merge", "--device=" + device()});
  }

  static v1::MergeRequest Request(v1::LseBase base, v1::LseLayout layout) {
    v1::MergeRequest request;
    *request.mutable_o_shape() = ShapeProto(kShape);
    request.mutable_lse_format()->set_base(base);
    request.mutable_lse_format()->set_layout(layout);
    return request;
  }

  static void Add(v1::MergeRequest& request, float o, const HostTensor& lse) {
    request.add_o(Bytes(HostTensor(kShape, o).view()));
    request.add_lse(Bytes(lse.view()));
  }

  static HostTensor Lse(float value) { return HostTensor(LseShape(kShape), value); }

  StatusOr<v1::MergeResponse> Merge(const v1::MergeRequest& request) const {
    return Call(*v1::MergeService::NewStub(server_.value().Channel()), &v1::MergeService::Stub::Merge,
                request);
  }

  // Of two states.
  std::pair<float, float> FirstRow(v1::LseBase base, std::pair<float, float> a,
                                   std::pair<float, float> b) const {
    v1::MergeRequest request = Request(base, v1::LSE_LAYOUT_TOKENS_HEADS);
    Add(request, a.first, Lse(a.second));
    Add(request, b.first, Lse(b.second));
    const v1::MergeResponse response = Must(Merge(request));
    return {Floats(response.o()).at(0), Floats(response.lse()).at(0)};
  }

  std::optional<TestServer> server_;
};

TEST_P(MergeRpcTest, EitherInfinityMeansEmptyAndNanShows) {
  EXPECT_EQ(FirstRow(v1::LSE_BASE_E, {1, 0}, {0, INFINITY}), std::pair(1.0F, 0.0F));
  EXPECT_EQ(FirstRow(v1::LSE_BASE_E, {NAN, -INFINITY}, {NAN, INFINITY}), std::pair(0.0F, -INFINITY));
  const auto [o, lse] = FirstRow(v1::LSE_BASE_E, {1, 0}, {0, NAN});
  EXPECT_TRUE(std::isnan(o) && std::isnan(lse));
}

TEST_P(MergeRpcTest, BaseTwoIsNotReadAsBaseE) {
  const auto [o, lse] = FirstRow(v1::LSE_BASE_2, {1, 0}, {0, 1.58496});
  EXPECT_NEAR(o, 0.25, 1e-6);
  EXPECT_NEAR(lse, 2, 1e-5);
}

TEST_P(MergeRpcTest, ASquareLseIsReadInTheLayoutThatItDeclares) {
  for (const v1::LseLayout layout : {v1::LSE_LAYOUT_TOKENS_HEADS, v1::LSE_LAYOUT_HEADS_TOKENS}) {
    const auto index = [&](int token, int head) {
      return layout == v1::LSE_LAYOUT_TOKENS_HEADS ? token * 4 + head : head * 4 + token;
    };
    const auto logit = [](int row) { return static_cast<float>((row >> 2) - row % 4); };
    HostTensor lse = Lse(0);
    for (int row = 0; row < 16; ++row) lse.Set(index(row / 4, row % 4), logit(row));
    v1::MergeRequest request = Request(v1::LSE_BASE_E, layout);
    Add(request, 1, lse);
    Add(request, 0, Lse(0));
    const v1::MergeResponse response = Must(Merge(request));
    for (int row = 0; row < 16; ++row) {
      EXPECT_NEAR(Floats(response.o()).at(row * kShape.dim), 1 / (1 + std::exp(-logit(row))), 1e-6);
      EXPECT_NEAR(Floats(response.lse()).at(index(row / 4, row % 4)), std::log1p(std::exp(logit(row))), 1e-6);
    }
  }
}

TEST_P(MergeRpcTest, StatesThatAreUndeclaredOrDoNotMatchAreRefused) {
  const auto refused = [](const char* text) { return Fails(StatusCode::kInvalidArgument, text); };
  EXPECT_THAT(Merge(Request(v1::LSE_BASE_UNSPECIFIED, v1::LSE_LAYOUT_TOKENS_HEADS)).status(),
              refused("lse_format.base must be given"));
  EXPECT_THAT(Merge(Request(v1::LSE_BASE_E, v1::LSE_LAYOUT_UNSPECIFIED)).status(),
              refused("lse_format.layout must be given"));
  v1::MergeRequest request = Request(v1::LSE_BASE_E, v1::LSE_LAYOUT_TOKENS_HEADS);
  EXPECT_THAT(Merge(request).status(), refused("the number of states is 0"));
  Add(request, 1, Lse(0));
  request.add_o("short");
  EXPECT_THAT(Merge(request).status(), refused("o has 2 states, but lse has 1"));
  request.add_lse(request.lse(0));
  EXPECT_THAT(Merge(request).status(), refused("o[1] has 5 bytes"));
}

TEST_P(MergeRpcTest, TheClientMergesLargeStatesInPieces) {
  const TensorShape shape{DType::kFloat16, 1500, 7, 100};
  std::deque<HostTensor> tensors;
  std::vector<StateView> states;
  std::vector<reference::State> exact_states;
  for (int i = 0; i < 5; ++i) {
    const HostTensor& o = tensors.emplace_back(HostTensor::Random(shape, i));
    const HostTensor& lse = tensors.emplace_back(HostTensor::Random(LseShape(shape), i + 10, 2));
    states.push_back({o.view(), static_cast<const float*>(lse.view().data)});
    exact_states.push_back({reference::Decode(o.view()), {}});
    for (int row = 0; row < shape.rows(); ++row)
      exact_states.back().lse.push_back(lse.Get(row % 7 * shape.tokens + row / 7) * std::log(2));
  }
  HostTensor out(shape, NAN);
  std::vector<float> lse(shape.rows());
  ASSERT_OK(Must(Client::Connect(server_.value().address()))
                .Merge(states, {LseBase::kTwo, LseLayout::kHeadsTokens}, out.mutable_view(), lse.data()));
  const reference::State exact = reference::Merge(exact_states);
  reference::ErrorMeter meter(shape.dtype);
  meter.Add(out.view(), exact.o);
  EXPECT_TRUE(meter.acceptable()) << meter.error();
  for (int row = 0; row < shape.rows(); ++row)
    ASSERT_NEAR(lse[row % 7 * shape.tokens + row / 7] * std::log(2), exact.lse[row], 1e-5);
}

TEST_P(MergeRpcTest, TheMostStatesGoThroughSharedMemoryOrWithoutIt) {
  const TensorShape shape{kFp32, 3, 2, 40};
  const std::vector<float> lse(shape.rows());
  std::deque<HostTensor> tensors;
  std::vector<StateView> states;
  states.reserve(kMaxMergeStates);
  for (int i = 0; i < kMaxMergeStates; ++i)
    states.push_back({tensors.emplace_back(shape, i).view(), lse.data()});
  for (const bool shared_memory : {true, false}) {
    const Client client = Must(Client::Connect(server_.value().address(), {.shared_memory = shared_memory}));
    for (int call = 0; call < 2; ++call) {  // The first learns of the region.
      HostTensor out(shape, NAN);
      ASSERT_OK(client.Merge(states, {}, out.mutable_view()));
      EXPECT_EQ(out, HostTensor(shape, 63.5));
    }
  }
}

TEST_P(MergeRpcTest, AStockStubMergesOnAStreamThatOutlivesABadCall) {
  grpc::ClientContext context;
  const auto stream = v1::MergeService::NewStub(server_.value().Channel())->MergeStream(&context);
  v1::MergeRequest request = Request(v1::LSE_BASE_E, v1::LSE_LAYOUT_TOKENS_HEADS);
  v1::MergeResponse response;
  ASSERT_TRUE(stream->Write(request) && stream->Read(&response));
  EXPECT_EQ(response.header().error().code(), grpc::INVALID_ARGUMENT);
  Add(request, 1, Lse(0));
  Add(request, 3, Lse(0));
  request.mutable_header()->set_id(7);
  ASSERT_TRUE(stream->Write(request) && stream->Read(&response));
  EXPECT_EQ(response.header().id(), 7);
  EXPECT_EQ(Floats(response.o()), std::vector<float>(kShape.rows() * kShape.dim, 2));
  stream->WritesDone();
  EXPECT_TRUE(stream->Finish().ok());
}

RUN_ON(MergeRpcTest, Devices());

}  // namespace
}  // namespace shardattn::testing
