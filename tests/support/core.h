// A device with its queue, for tests that drive shards and merge services without gRPC.
#pragma once

#include "kernels/reference/host_tensor.h"
#include "server/shard/device_queue.h"
#include "tests/support/backends.h"
#include "tests/support/matchers.h"
#include "tests/support/must.h"
#include "tests/support/test_executor.h"

namespace shardattn::testing {

inline Tensor ToTensor(TensorView view) {
  return {view.shape, absl::Cord(std::string(Borrow(view.data, view.shape.bytes())))};
}

inline HostTensor ToHost(const Tensor& tensor) {
  HostTensor host(tensor.shape);
  CopyTo(tensor.bytes, host.mutable_view().data);
  return host;
}

// One head of size 64. With Q = 0, O is the mean of the visible V and LSE is the log of their count.
inline Tensor Filled(int tokens, float value) {
  return ToTensor(HostTensor({DType::kBFloat16, tokens, 1, 64}, value).view());
}

class CoreTest : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped()) return;
    device_ = Must(OpenDevice(device()));
    pin_ = Must(device_->PinHostMemory(arena_->memory()));
    queue_ = std::make_unique<DeviceQueue>(*device_, *arena_,
                                           [](const Status& status) { ADD_FAILURE() << status; });
  }

  TestExecutor executor_;
  const std::shared_ptr<Arena> arena_ = Must(Arena::Create(64 << 20));
  std::unique_ptr<Device> device_;
  std::unique_ptr<Pin> pin_;
  std::unique_ptr<DeviceQueue> queue_;
};

}  // namespace shardattn::testing
