// Plans that are ready on the GPU.
#pragma once

#include <array>
#include <list>
#include <vector>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/routing.h"

namespace shardattn::cuda {

// The entries of a batch that one kernel serves.
struct Pass {
  AttendKernel kernel;
  int workers;
  int64_t longest;  // See Plan.
  bool streams;     // Whether pages, which are soon done with, should leave the L2 cache before the parts.
  size_t items_offset;
  size_t joins_offset;
  std::vector<Join> joins;
};

struct DevicePlan {
  // The tiles are at offset 0.
  template <class T>
  const T* At(size_t offset) const {
    return reinterpret_cast<const T*>(memory.get() + offset);
  }

  Batch batch;
  std::vector<Pass> passes;

  // If entries share prefixes, `passes` are for its `rest`.
  std::optional<Cascade> cascade;
  std::vector<Pass> stem_passes;
  size_t gathered_offset = 0;
  size_t joined_offset = 0;
  size_t links_offset = 0;

  DeviceMemory memory;
  size_t capacity = 0;
};

// Keeps the latest plans of one pool. The layers of a step have equal batches, so only its first layer plans,
// even when several callers, or the pieces of one call, take turns. Not thread-safe.
class PlanCache {
 public:
  // `gpu` outlives the cache.
  static StatusOr<PlanCache> Create(const Gpu& gpu, const PoolShape& shape);

  // Valid until the next call.
  StatusOr<const DevicePlan*> Find(const Batch& batch);

 private:
  PlanCache(const Gpu& gpu, const PoolShape& shape) : gpu_(gpu), shape_(shape) {}

  StatusOr<LoadedKernel> Load(const AttendKernel& kernel) const;
  Status Make(const Batch& batch, DevicePlan& plan);
  std::vector<Pass> MakePasses(const Batch& batch, std::span<const Tile> tiles);
  Status Upload(DevicePlan& plan);

  // Appends to the image, and returns the offset.
  template <class T>
  size_t Add(const std::vector<T>& array);

  const Gpu& gpu_;
  const PoolShape shape_;
  std::array<std::vector<LoadedKernel>, 2> kernels_;  // For 16-bit queries, and for fp8 ones.
  std::list<DevicePlan> plans_;                       // The most recently used first.
  size_t capacity_ = 0;                               // Of all of them.
  std::vector<std::byte> image_;  // A plan's arrays end to end, so that they reach the GPU in one copy.
};

}  // namespace shardattn::cuda
