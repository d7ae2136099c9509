#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "tests/support/rig.h"

namespace shardattn::testing {

struct PoolOptions {
  int layers = 1;     // Each gets the same tokens.
  int min_pages = 0;  // The tokens take the last pages.

  // By default those of the first problem's Q, K and V.
  std::optional<DType> dtype = std::nullopt;
  std::optional<DType> key_dtype = std::nullopt;
  std::optional<DType> value_dtype = std::nullopt;

  // If given, the scale of all fp8 keys and of all fp8 values.
  std::optional<std::array<float, 2>> scales = std::nullopt;

  // Problems then share the pages in which they start with the same tokens, as forks do.
  bool share_pages = false;
  bool deterministic = false;

  // Fills unused slots with NaN. A GPU then looks for overflow at every step, as it need not in a usual pool.
  bool poison = true;
};

// Sequences stored in shuffled pages, and the batch that attends over them.
// The problems agree in all but their tokens and positions, and their tensors outlive this object.
class PagedBatch {
 public:
  PagedBatch(Rig& rig, std::vector<reference::Problem> problems, const PoolOptions& options = {});

  // Attends over the last layer.
  StateTensors Attend(DType out_dtype);

  // Makes each query an entry of its own, as in decoding. Only Attend() may follow.
  void SeparateQueries();

  // For a caller that launches: the problems' queries end to end, and a call that lacks only its tensors.
  Buffer Queries();
  CallIo Call(DType out_dtype) const;
  TensorShape out_shape(DType dtype) const;

  Pool& pool() { return *pool_; }
  const Batch& batch() const { return batch_; }

  // The keys and values of a problem, read back from the last layer: as they are stored, or in 16 bits.
  std::array<HostTensor, 2> Read(size_t problem, bool as_stored);

  // The problem with the keys and values that the pool has made of its own.
  reference::Problem Stored(size_t problem);

  struct Errors {
    reference::ErrorMeter o;
    double lse;  // The largest, relative to max(1, |LSE|).
  };
  // Over the last `queries` of each problem.
  Errors Compare(const StateTensors& actual, int queries = kMaxPosition);

 private:
  std::span<const Tile> TilesOf(size_t problem) const;
  int32_t SharedTiles(size_t problem, std::span<const PositionRange> ranges, size_t other) const;
  void Poison(std::span<const int32_t> pages);
  void Store(size_t problem, const PoolOptions& options);
  void StageVariants();

  Rig& rig_;
  const std::vector<reference::Problem> problems_;
  std::unique_ptr<Pool> pool_;
  Batch batch_;
  std::vector<int32_t> shared_tiles_;  // For each problem, those that an earlier one stores.
  int32_t tokens_ = 0;
  Buffer head_terms_;
  Buffer custom_mask_;
  std::deque<std::array<HostTensor, 2>> read_back_;
};

// The same problem with at most its last `count` queries.
reference::Problem LastQueries(reference::Problem problem, int count);

// The largest difference, relative to max(1, |exact|). An empty row must match exactly; NaN never does.
double LseError(TensorView actual, std::span<const double> exact);

// Calls work(i) for each i below `count`, on all cores.
void InParallel(size_t count, const std::function<void(size_t)>& work);

}  // namespace shardattn::testing
