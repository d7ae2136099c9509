#pragma once

#include <memory>
#include <optional>

#include "model/tensor.h"
#include "proto/wire/frame.h"
#include "proto/wire/region.h"
#include "server/rpc/resources.h"
#include "shardattn/v1/common.pb.h"

namespace shardattn::rpc {

// A stream's shared memory, on the server. It lives until the stream and every tensor in it are gone.
// The caller can change its contents at any time, so it holds only tensors' elements, never anything checked.
class StreamRegion : public std::enable_shared_from_this<StreamRegion> {
 public:
  // Null if the server has given out all that it may, or cannot make one. The stream then works without.
  static std::shared_ptr<StreamRegion> Create(const std::shared_ptr<Resources>& resources);

  StreamRegion(std::shared_ptr<Resources> resources, Budget::Share share, wire::Region region)
      : resources_(std::move(resources)), share_(std::move(share)), region_(std::move(region)) {}
  ~StreamRegion();

  const std::string& offer() const { return region_.offer; }

  // Adds the header's inputs to `request`, and returns its room for the reply.
  StatusOr<Room> Resolve(const v1::CallHeader& header, wire::Frame& request);

  // Replaces those tensors of `reply` that are in `room` with extents in `header`. If none is and
  // `may_copy`, it first copies in those that fit.
  void Refer(const Room& room, bool may_copy, wire::Frame& reply, v1::ReplyHeader& header) const;

 private:
  StatusOr<std::span<std::byte>> Bytes(const v1::Extent& extent) const;

  const std::shared_ptr<Resources> resources_;
  const Budget::Share share_;
  const wire::Region region_;
  std::optional<StatusOr<std::unique_ptr<Pin>>> pin_;  // Tried at first use. Without it, tensors are copied.
};

}  // namespace shardattn::rpc
