// The services as a caller with generated stubs and none of our code sees them.
#include <cmath>
#include <functional>

#include "proto/wire/status.h"
#include "tests/support/servers.h"

namespace shardattn::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatEq;

// Sequence "s" has four tokens with V = 1.
class StockStubTest : public ::testing::Test {
 protected:
  void SetUp() override {
    v1::Cache cache;
    cache.set_name("c");
    cache.set_layers(2);
    cache.set_kv_heads(2);
    cache.set_head_dim(64);
    cache.set_dtype(v1::DTYPE_BFLOAT16);
    cache.set_max_tokens(4096);
    ASSERT_EQ(Must(Call(*stub_, &AttentionStub::CreateCache, cache)).value_dim(), 64);
    v1::AppendRequest append;
    append.set_cache("c");
    *append.add_entries() = Step(0, 4).entries(0);
    *append.mutable_k_shape() = *append.mutable_v_shape() = ShapeProto(Heads(4, 1).shape());
    append.set_k(Bytes(Heads(4, 1).view()));
    append.set_v(append.k());
    Must(Call(*stub_, &AttentionStub::Append, append));
  }

  static HostTensor Heads(int tokens, float value) {
    return HostTensor({DType::kBFloat16, tokens, 2, 64}, value);
  }

  // Adds tokens with V = 6, and attends.
  static v1::AttendRequest Step(int position, int tokens = 1) {
    v1::AttendRequest request = ReadRequest("s", position + tokens, Heads(tokens, 0).view());
    request.mutable_entries(0)->set_position(position);
    *request.mutable_k_shape() = *request.mutable_v_shape() = request.q_shape();
    request.set_k(Bytes(Heads(tokens, 6).view()));
    request.set_v(request.k());
    return request;
  }

  StatusOr<v1::AttendResponse> Attend(const v1::AttendRequest& request) {
    return Call(*stub_, &AttentionStub::Attend, request);
  }

  const TestServer server_;
  const std::unique_ptr<AttentionStub> stub_ = v1::AttentionService::NewStub(server_.Channel());
};

TEST_F(StockStubTest, AnIdPositionsAndLengthsAreAllThatACallerNeeds) {
  v1::AttendRequest request = Step(4);
  request.mutable_lse_format()->set_base(v1::LSE_BASE_2);
  const v1::AttendResponse response = Must(Attend(request));
  EXPECT_EQ(response.o_shape().SerializeAsString(),
            ShapeProto({DType::kFloat32, 1, 2, 64}).SerializeAsString());
  EXPECT_THAT(Floats(response.o()), Each(FloatEq(2)));
  EXPECT_THAT(Floats(response.lse()), ElementsAre(FloatEq(std::log2(5.0F)), FloatEq(std::log2(5.0F))));
  EXPECT_THAT(Attend(request).status(), Fails(StatusCode::kAlreadyExists, "set resend"));
  request.set_resend(true);
  EXPECT_EQ(Must(Attend(request)).o(), response.o());

  v1::ReleaseRequest release;
  release.set_cache("c");
  release.add_sequences("s");
  Must(Call(*stub_, &AttentionStub::Release, release));
  EXPECT_THAT(Attend(Step(5)).status(), Fails(StatusCode::kNotFound, "released"));
}

TEST_F(StockStubTest, BadInputIsRefusedByFieldAndChangesNothing) {
  using Request = v1::AttendRequest;
  const auto expect = [&](const char* text, const std::function<void(Request&)>& spoil,
                          StatusCode code = StatusCode::kInvalidArgument) {
    Request request = Step(4);
    request.set_v(Bytes(Heads(1, 1000).view()));
    spoil(request);
    EXPECT_THAT(Attend(request).status(), Fails(code, text));
  };
  expect("no cache \"nope\"", [](Request& r) { r.set_cache("nope"); }, StatusCode::kNotFound);
  expect("cache has 0 bytes", [](Request& r) { r.clear_cache(); });
  expect("layer is -1", [](Request& r) { r.set_layer(-1); });
  expect("q has 255 bytes", [](Request& r) { r.mutable_q()->pop_back(); });
  expect("k has bytes but no k_shape", [](Request& r) { r.clear_k_shape(); });
  expect("k and v must be given together", [](Request& r) { r.clear_k_shape(), r.clear_k(); });
  expect("v_shape.dtype must be given", [](Request& r) { r.mutable_v_shape()->clear_dtype(); });
  expect("v has dtype float16", [](Request& r) { r.mutable_v_shape()->set_dtype(v1::DTYPE_FLOAT16); });
  expect("q has the impossible shape",
         [](Request& r) { r.mutable_q_shape()->set_heads((int64_t{1} << 62) + 2); });
  expect("k has the impossible shape", [](Request& r) { r.mutable_k_shape()->set_tokens(-1); });
  expect("q has 1 heads, not a multiple of the 2 KV heads",
         [](Request& r) { r.mutable_q_shape()->set_heads(1), r.mutable_q_shape()->set_dim(128); });
  expect("q has dim 32, not the head_dim 64",
         [](Request& r) { r.mutable_q_shape()->set_heads(4), r.mutable_q_shape()->set_dim(32); });
  expect("q has 1 tokens, but the entries have 0", [](Request& r) { r.clear_entries(); });
  expect("entries[0]: sequence has 0 bytes", [](Request& r) { r.mutable_entries(0)->clear_sequence(); });
  expect("entries[0]: length is 4", [](Request& r) { r.mutable_entries(0)->set_length(4); });
  expect("entries[0]: position and tokens give [-1, 0)",
         [](Request& r) { r.mutable_entries(0)->set_position(-1); });
  expect("position and tokens give [2147483647, 2147483648)",
         [](Request& r) { r.mutable_entries(0)->set_position(INT32_MAX); });
  expect("previous_epoch 1 is above epoch 0",
         [](Request& r) { r.mutable_entries(0)->set_previous_epoch(1); });
  expect("entries[1]: sequence \"s\" is written twice",
         [](Request& r) { *r.add_entries() = Step(5).entries(0); });
  expect("scale is nan", [](Request& r) { r.set_scale(NAN); });
  expect("mask has the unknown value 9", [](Request& r) {
    r.GetReflection()->SetEnumValue(&r, r.GetDescriptor()->FindFieldByName("mask"), 9);
  });
  expect("out_dtype is scaled_int16", [](Request& r) { r.set_out_dtype(v1::DTYPE_SCALED_INT16); });
  expect(
      "does not know field 40",
      [](Request& r) { r.GetReflection()->MutableUnknownFields(&r)->AddVarint(40, 1); },
      StatusCode::kUnimplemented);
  expect(
      "lacks positions [4, 9)",
      [](Request& r) { r.mutable_entries(0)->set_position(9), r.mutable_entries(0)->set_length(10); },
      StatusCode::kDataLoss);
  EXPECT_THAT(Floats(Must(Attend(Step(4))).o()), Each(FloatEq(2)));
}

TEST_F(StockStubTest, MissingTokensComeAsTypedDetails) {
  const Status status = Attend(ReadRequest("s", 7, Heads(1, 0).view())).status();
  EXPECT_EQ(status.code(), StatusCode::kDataLoss);
  EXPECT_THAT(GetMissing(status), ElementsAre(MissingTokens{"s", 0, {{4, 7}}}));
}

TEST_F(StockStubTest, AFailureOfManyLongIdsStillFitsAStockClientsTrailers) {
  v1::AttendRequest request = ReadRequest(std::string(256, '\x01'), 7, Heads(200, 0).view());
  request.mutable_entries(0)->set_tokens(1);
  while (request.entries_size() < 200) *request.add_entries() = v1::Entry(request.entries(0));
  const Status status = Attend(request).status();
  EXPECT_THAT(status, Fails(StatusCode::kNotFound, "lacks positions [0, 7)"));
  EXPECT_FALSE(GetMissing(status).empty());
}

TEST_F(StockStubTest, AStreamAnswersEachCallUnderItsIdAndOutlivesAFailedOne) {
  grpc::ClientContext context;
  const auto stream = stub_->AttendStream(&context);
  for (int id = 1; id <= 20; ++id) {
    v1::AttendRequest request = ReadRequest("s", 4, Heads(id, 0).view());
    request.mutable_header()->set_id(id);
    request.set_layer(id == 7 ? 5 : 0);
    ASSERT_TRUE(stream->Write(request));
  }
  stream->WritesDone();
  int answers = 0;
  for (v1::AttendResponse response; stream->Read(&response); ++answers) {
    if (response.header().id() == 7) {
      EXPECT_THAT(wire::FromProto(response.header().error()),
                  Fails(StatusCode::kInvalidArgument, "layer is 5"));
    } else {
      EXPECT_EQ(Floats(response.o()), std::vector<float>(response.header().id() * 128, 1));
    }
  }
  EXPECT_EQ(answers, 20);
  EXPECT_TRUE(stream->Finish().ok());
}

}  // namespace
}  // namespace shardattn::testing
