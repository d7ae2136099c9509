// Real server processes on loopback, and stock gRPC stubs to call them with.
#pragma once

#include <grpcpp/grpcpp.h>
#include <sys/wait.h>

#include <thread>

#include "client/client.h"
#include "client/local.h"
#include "kernels/reference/host_tensor.h"
#include "proto/wire/grpc.h"
#include "shardattn/v1/attention.grpc.pb.h"
#include "tests/support/matchers.h"
#include "tests/support/must.h"

namespace shardattn::testing {

// Checks that the server stops cleanly, which is also how a sanitizer's report in it fails the test.
class TestServer {
 public:
  explicit TestServer(std::vector<std::string> flags = {}) {
    flags.insert(flags.begin(), {"--device=cpu", "--log_level=error", "--loops=2"});
    process_ = Must(ServerProcess::Spawn(flags));
  }
  ~TestServer() {
    if (!killed_) {
      EXPECT_EQ(process_->Stop(), 0);
    }
  }

  std::string address() const { return Must(process_->Address()); }
  ServerProcess& process() const { return *process_; }

  // Returns once every thread has stopped. Stopping the server also thaws it.
  void Freeze() const {
    kill(process_->pid(), SIGSTOP);
    waitpid(process_->pid(), nullptr, WUNTRACED);
  }
  void Thaw() const { kill(process_->pid(), SIGCONT); }

  void Kill() {
    killed_ = true;
    process_->Stop(SIGKILL);
  }

  // With gRPC's default limits.
  std::shared_ptr<grpc::Channel> Channel(grpc::ChannelArguments arguments = {}) const {
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    return grpc::CreateCustomChannel(address(), grpc::InsecureChannelCredentials(), arguments);
  }

 private:
  std::unique_ptr<ServerProcess> process_;
  bool killed_ = false;
};

// Whether `condition` comes true within ten seconds.
template <class Condition>
bool Eventually(Condition condition) {
  for (int tries = 0; tries < 1000; ++tries) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return false;
}

// One head of size 64. With Q = 0, O is the mean of the visible V and LSE is the log of their count.
inline CacheSpec SmallCache(int64_t max_tokens = 1024) {
  return {"c", 2, 1, 64, 64, DType::kBFloat16, max_tokens};
}

inline HostTensor Rows(int tokens, float value, DType dtype = DType::kBFloat16) {
  return HostTensor({dtype, tokens, 1, 64}, value);
}

inline Status Store(const Sequence& sequence, int tokens, float value, Phase phase = Phase::kInferred) {
  return sequence.Append(0, Rows(tokens, 1).view(), Rows(tokens, value).view(), {.phase = phase});
}

inline StatusOr<float> Mean(const Sequence& sequence, std::optional<Duration> timeout = std::nullopt) {
  HostTensor out = Rows(1, NAN, DType::kFloat32);
  RETURN_IF_ERROR(sequence.AttendAt(0, sequence.length(0), Rows(1, 0).view(), out.mutable_view(), nullptr,
                                    {.timeout = timeout}));
  return out.Get(0);
}

inline std::string Bytes(TensorView tensor) {
  return {static_cast<const char*>(tensor.data), tensor.shape.bytes()};
}

inline v1::TensorShape ShapeProto(const TensorShape& shape) {
  v1::TensorShape proto;
  proto.set_dtype(shape.dtype == DType::kFloat32   ? v1::DTYPE_FLOAT32
                  : shape.dtype == DType::kFloat16 ? v1::DTYPE_FLOAT16
                                                   : v1::DTYPE_BFLOAT16);
  proto.set_tokens(shape.tokens);
  proto.set_heads(shape.heads);
  proto.set_dim(shape.dim);
  return proto;
}

inline std::vector<float> Floats(const std::string& bytes) {
  std::vector<float> values(bytes.size() / sizeof(float));
  bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
  return values;
}

// A call to cache "c" that only reads, with `q` past the end of the sequence and a float32 result.
inline v1::AttendRequest ReadRequest(const std::string& sequence, int length, TensorView q) {
  v1::AttendRequest request;
  request.set_cache("c");
  v1::Entry& entry = *request.add_entries();
  entry.set_sequence(sequence);
  entry.set_length(length);
  entry.set_position(length);
  entry.set_tokens(static_cast<int32_t>(q.shape.tokens));
  *request.mutable_q_shape() = ShapeProto(q.shape);
  request.set_q(Bytes(q));
  request.set_out_dtype(v1::DTYPE_FLOAT32);
  return request;
}

// Makes a unary call through a generated stub.
template <class Stub, class Request, class Response>
StatusOr<Response> Call(Stub& stub,
                        grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                        const Request& request) {
  grpc::ClientContext context;
  Response response;
  RETURN_IF_ERROR(wire::FromGrpc((stub.*method)(&context, request, &response)));
  return response;
}

using AttentionStub = v1::AttentionService::Stub;

}  // namespace shardattn::testing
