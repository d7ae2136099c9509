// Drives a device directly, for kernel tests and benchmarks. Every failure throws.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/arena.h"
#include "kernels/device.h"
#include "kernels/reference/host_tensor.h"
#include "kernels/reference/reference.h"

namespace shardattn::testing {

struct StateTensors {
  HostTensor o;
  HostTensor lse;  // [tokens, heads, 1].
};

// A device, and host memory within its reach.
class Rig {
 public:
  explicit Rig(const std::string& device, const DeviceOptions& options = {},
               size_t host_bytes = size_t{64} << 20);

  Device& device() { return *device_; }
  void Finish();

  Buffer Copy(TensorView tensor);

  // Filled with NaN, so that what a kernel leaves unwritten shows.
  Buffer Poisoned(size_t size);

  StateTensors Merge(const std::vector<StateTensors>& states, DType out_dtype) {
    return Merge(states, states[0].o.shape(), out_dtype);
  }
  StateTensors Merge(const std::vector<StateTensors>& states, TensorShape shape, DType out_dtype);

 private:
  std::unique_ptr<Device> device_;
  std::shared_ptr<Arena> arena_;
  std::unique_ptr<Pin> pin_;
};

// Sequences stored in shuffled pages, whose unused slots hold NaN, and the batch that attends over them.
// The problems agree in types, heads, scale and mask, and their tensors outlive this object.
class PagedBatch {
 public:
  // Every layer gets the same tokens. They take the last pages of a pool of at least `min_pages`.
  PagedBatch(Rig& rig, std::vector<reference::Problem> problems, int layers = 1, int min_pages = 0);

  // Attends over the last layer.
  StateTensors Attend(DType out_dtype);

  // The problems' queries, end to end.
  Buffer Queries();
  TensorShape out_shape(DType dtype) const;

  Pool& pool() { return *pool_; }
  const Batch& batch() const { return batch_; }

  struct Errors {
    reference::ErrorMeter o;
    double lse;  // The largest, relative to max(1, |LSE|).
  };
  // Over the last `queries` of each problem.
  Errors Compare(const StateTensors& actual, int queries = kMaxPosition) const;

 private:
  void Store(const reference::Problem& problem, std::span<const Tile> tiles);

  Rig& rig_;
  const std::vector<reference::Problem> problems_;
  std::unique_ptr<Pool> pool_;
  Batch batch_;
  int32_t tokens_ = 0;
};

// The same problem with at most its last `count` queries.
reference::Problem LastQueries(reference::Problem problem, int count);

// The largest difference, relative to max(1, |exact|). An empty row must match exactly; NaN never does.
double LseError(TensorView actual, std::span<const double> exact);

}  // namespace shardattn::testing
