#pragma once

#include <memory>

#include "base/arena.h"

namespace shardattn::wire {

// How a caller whose tensors are on a GPU reaches them. Cords over such memory are only cut and measured.
// Thread-safe.
class GpuAccess {
 public:
  virtual ~GpuAccess() = default;

  // Either side may be on a GPU. Returns when the copy is done.
  virtual Status Copy(const absl::Cord& from, void* to) = 0;

  // Maps a server's region, given its CUDA IPC handle.
  virtual StatusOr<std::shared_ptr<Arena>> OpenRegion(const std::string& handle) = 0;
};

// `gpu` is null if both sides are in host memory.
inline Status CopyWith(GpuAccess* gpu, const absl::Cord& from, void* to) {
  if (gpu != nullptr) return gpu->Copy(from, to);
  CopyTo(from, to);
  return absl::OkStatus();
}

}  // namespace shardattn::wire
