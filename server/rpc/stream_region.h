#pragma once

#include <memory>
#include <optional>

#include "model/tensor.h"
#include "proto/wire/frame.h"
#include "proto/wire/region.h"
#include "server/rpc/resources.h"
#include "shardattn/v1/common.pb.h"

namespace shardattn::rpc {

// A stream's shared memory, on the server: in the host and, if the caller asks, on the GPU too. It lives
// until the stream and every tensor in it are gone. The caller can change its contents at any time, so it
// holds only tensors' elements, never anything that is checked.
class StreamRegion : public std::enable_shared_from_this<StreamRegion> {
 public:
  // Null if the server has given out all that it may, or cannot make one. The stream then works without.
  static std::shared_ptr<StreamRegion> Create(const std::shared_ptr<Resources>& resources);

  StreamRegion(std::shared_ptr<Resources> resources, Budget::Share share, wire::Region region)
      : resources_(std::move(resources)), share_(std::move(share)), region_(std::move(region)) {}
  ~StreamRegion();

  const std::string& offer() const { return region_.offer; }

  // Returns the CUDA IPC handle of the part on the GPU, making that if need be.
  StatusOr<std::string> OpenOnGpu();

  // Adds the header's inputs to `request`, and returns its room for the reply.
  StatusOr<Room> Resolve(const v1::CallHeader& header, wire::Frame& request);

  // Replaces those tensors of `reply` that are in `room` with extents in `header`. If none is and
  // `may_copy`, it first copies in those that fit.
  void Refer(const Room& room, bool may_copy, wire::Frame& reply, v1::ReplyHeader& header) const;

 private:
  std::span<std::byte> Memory(bool on_gpu) const;
  StatusOr<std::span<std::byte>> Bytes(const v1::Extent& extent, bool on_gpu) const;

  const std::shared_ptr<Resources> resources_;
  const Budget::Share share_;
  const wire::Region region_;
  std::optional<StatusOr<std::unique_ptr<Pin>>> pin_;  // Tried at first use. Without it, tensors are copied.
  Budget::Share gpu_share_;
  std::unique_ptr<SharedDeviceMemory> gpu_memory_;
};

}  // namespace shardattn::rpc
