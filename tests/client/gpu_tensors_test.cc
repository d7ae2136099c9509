// A caller whose tensors are on the GPU.
#include <cmath>

#include "kernels/cuda/runtime.h"
#include "kernels/device.h"
#include "kernels/reference/reference.h"
#include "proto/wire/region.h"
#include "proto/wire/status.h"
#include "tests/support/dtypes.h"
#include "tests/support/servers.h"

namespace shardattn::testing {
namespace {

void Check(cudaError_t error) { Must(cuda::ToStatus(error, "run a test")); }

class GpuTensor {
 public:
  explicit GpuTensor(const TensorShape& shape)
      : shape_(shape), memory_(Must(cuda::AllocateDeviceMemory(shape.bytes()))) {
    Check(cudaMemset(data(), 0xFF, shape.bytes()));
    Check(cudaDeviceSynchronize());
  }

  explicit GpuTensor(const HostTensor& from) : GpuTensor(from.shape()) {
    Check(cudaMemcpy(data(), from.view().data, shape_.bytes(), cudaMemcpyDefault));
    Check(cudaDeviceSynchronize());
  }

  void* data() const { return memory_.get(); }
  TensorView view() const { return {shape_, data()}; }

  HostTensor ToHost() const {
    HostTensor host(shape_);
    Check(cudaMemcpy(host.mutable_view().data, data(), shape_.bytes(), cudaMemcpyDefault));
    return host;
  }

 private:
  TensorShape shape_;
  cuda::DeviceMemory memory_;
};

size_t FreeGpuBytes() {
  size_t free = 0;
  size_t total = 0;
  Check(cudaMemGetInfo(&free, &total));
  return free;
}

class GpuTensorsTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!GpuPresent()) GTEST_SKIP() << "no GPU";
  }

  // Prefills a new sequence whose K and V are `inputs` too.
  static void ExpectPrefillIsRight(const Cache& cache, const HostTensor& inputs) {
    const TensorShape shape = inputs.shape();
    const GpuTensor source(inputs);
    const GpuTensor late(shape);
    const GpuTensor out(shape);
    const GpuTensor lse(LseShape(shape));
    // The inputs are NaN until the caller's stream gets to this copy.
    const cuda::Stream stream = Must(cuda::CreateStream());
    Check(cudaLaunchHostFunc(
        stream.get(), [](void* /*unused*/) { std::this_thread::sleep_for(std::chrono::milliseconds(20)); },
        nullptr));
    Check(cudaMemcpyAsync(late.data(), source.data(), shape.bytes(), cudaMemcpyDefault, stream.get()));

    const Sequence sequence = cache.NewSequence("s");
    const BatchItem item{&sequence, static_cast<int32_t>(shape.tokens), {}};
    ASSERT_OK(cache.Attend(0, {&item, 1},
                           {late.view(),
                            late.view(),
                            late.view(),
                            {shape, out.data()},
                            static_cast<float*>(lse.data()),
                            GpuStream{0, stream.get()}},
                           {.scale = 0.125, .lse_format = {.layout = LseLayout::kHeadsTokens}}));
    HostTensor stored({kBf16, shape.tokens, shape.heads, shape.dim});
    for (int64_t i = 0; i < stored.size(); ++i) stored.Set(i, inputs.Get(i));
    const reference::State exact =
        reference::Attend({.q = stored.view(), .k = stored.view(), .v = stored.view(), .scale = 0.125});
    reference::ErrorMeter meter(kBf16);
    meter.Add(out.ToHost().view(), exact.o);
    EXPECT_TRUE(meter.acceptable()) << meter.error();
    const HostTensor lses = lse.ToHost();
    for (int64_t row = 0; row < shape.rows(); ++row)
      ASSERT_NEAR(lses.Get(row % shape.heads * shape.tokens + row / shape.heads), exact.lse[row], 1e-4);
    ASSERT_OK(sequence.Release());
  }
};

TEST_F(GpuTensorsTest, EveryPathGivesTheRightAnswer) {
  const TestServer whole({"--device=cuda:0"});
  const TestServer merge({"--roles=merge", "--decode_shards=" + whole.address()});
  for (const auto& [server, shared_memory] : {std::pair{&whole, true}, {&whole, false}, {&merge, true}}) {
    const Client client = Must(Client::Connect(server->address(), {.shared_memory = shared_memory}));
    const Cache small = Must(client.CreateCache({"small", 1, 1, 8, 8, kBf16, 64}));
    const Cache large = Must(client.CreateCache({"large", 1, 8, 128, 128, kBf16, 1024}));
    for (const DType dtype : {kBf16, kBf16, DType::kFloat32}) {
      ExpectPrefillIsRight(small, HostTensor::Random({dtype, 1, 1, 8}, 1));
      ExpectPrefillIsRight(large, HostTensor::Random({dtype, 600, 8, 128}, 2));
    }
  }
}

TEST_F(GpuTensorsTest, AGroupOfOneShardSharesGpuMemoryUntilTheConnectionEnds) {
  const TestServer server({"--device=cuda:0"});
  std::optional<Client> client = Must(Client::Connect(server.address()));
  const Cache cache = Must(client->CreateCache(SmallCache()));
  const HostTensor inputs = HostTensor::Random({kBf16, 10, 1, 64}, 1);
  ExpectPrefillIsRight(cache, inputs);  // This one opens the stream, and goes through the host.
  const size_t before = FreeGpuBytes();
  ExpectPrefillIsRight(cache, inputs);
  EXPECT_LE(FreeGpuBytes(), before - wire::kRegionBytes);
  client.reset();
  EXPECT_TRUE(Eventually([&] { return FreeGpuBytes() > before - wire::kRegionBytes / 2; }));
}

TEST_F(GpuTensorsTest, ACallThatWouldMakeTheCpuTouchGpuMemoryIsRefused) {
  const TestServer server({"--device=cuda:0"});
  const Client client = Must(Client::Connect(server.address()));
  const Sequence sequence = Must(client.CreateCache(SmallCache())).NewSequence("s");
  ASSERT_OK(Store(sequence, 1, 1));
  grpc::ClientContext context;
  context.AddMetadata(wire::kRegionMetadata, "ask");
  const auto stream = v1::AttentionService::NewStub(server.Channel())->AttendStream(&context);
  const auto call = [&](const v1::AttendRequest& request) {
    v1::AttendResponse response;
    if (!stream->Write(request) || !stream->Read(&response))
      return absl::UnavailableError("the stream ended");
    return response.header().has_error() ? wire::FromProto(response.header().error()) : absl::OkStatus();
  };
  const auto on_gpu = [&](int length, const HostTensor& q, int offset = 0) {
    v1::AttendRequest request = ReadRequest(sequence.id(), length, q.view());
    v1::Extent& input = *request.mutable_header()->add_inputs();
    input.set_field(v1::AttendRequest::kQFieldNumber);
    input.set_offset(offset);
    input.set_size(request.q().size());
    request.clear_q();
    request.mutable_header()->set_on_gpu(true);
    request.mutable_header()->mutable_reply_room()->set_offset(wire::kRegionBytes / 2);
    request.mutable_header()->mutable_reply_room()->set_size(wire::kRegionBytes / 2);
    return request;
  };
  const auto refused = [](const char* text) { return Fails(StatusCode::kInvalidArgument, text); };
  EXPECT_THAT(call(on_gpu(1, Rows(1, 0))), refused("outside the stream's 0 bytes"));
  v1::AttendRequest open;
  open.mutable_header()->set_open_gpu_region(true);
  EXPECT_THAT(call(open), refused("needs a reply_room"));
  open.mutable_header()->mutable_reply_room()->set_size(64);
  ASSERT_OK(call(open));

  EXPECT_THAT(call(on_gpu(1, Rows(1, 0), /*offset=*/2)), refused("not a multiple of 16"));
  EXPECT_THAT(call(on_gpu(0, Rows(1, 0))), refused("no entry that sees nothing"));
  EXPECT_THAT(call(on_gpu(1, Rows(1, 0, DType::kFloat32))), refused("no float32 input"));
  EXPECT_THAT(call(on_gpu(1, Rows(20'000, 0))), refused("one piece"));
  v1::AttendRequest request = on_gpu(1, Rows(1, 0));
  EXPECT_OK(call(request));
  request.mutable_lse_format()->set_base(v1::LSE_BASE_2);
  EXPECT_THAT(call(request), refused("lse_format"));
}

}  // namespace
}  // namespace shardattn::testing
