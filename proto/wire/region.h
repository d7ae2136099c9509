// Shared memory for the tensors of one stream between two processes of one user on one host.
//
// The caller asks in its initial metadata, and the server answers in its own with an offer. The server makes
// the region, seals its size and ends it with the stream; the caller decides what goes where in it.
#pragma once

#include <string>

#include "base/descriptor.h"
#include "base/mapping.h"

namespace shardattn::wire {

inline constexpr char kRegionMetadata[] = "shardattn-region";
inline constexpr size_t kRegionBytes = size_t{16} << 20;

// The server's end.
struct Region {
  static StatusOr<Region> Create();

  Descriptor file;
  Mapping mapping;
  std::string offer;
};

// The caller's end. Fails unless the server is a process of this user, on this host and in this PID
// namespace.
StatusOr<Mapping> OpenRegion(absl::string_view offer);

}  // namespace shardattn::wire
