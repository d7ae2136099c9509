#include "kernels/cuda/routing.h"

namespace shardattn::cuda {
namespace {

// Measured on an H100: a small batch ends soonest if a worker's rows times its steps are at most this.
constexpr int kQuickRowSteps = 16;

// Spare rows take another launch, which pays if each worker is spared this many tiles.
constexpr int64_t kMinSparedTiles = 16;

// A small batch spends its time waiting, and less of it in a kernel for fewer rows. So the smallest kernel
// that has a worker for each block, and little for each to do, takes all of it. Otherwise this is the last.
size_t LargestKernel(const Batch& batch, int32_t kv_heads, std::span<const LoadedKernel> kernels) {
  const int32_t group = batch.query_heads / kv_heads;
  for (size_t i = 0; i < kernels.size() && kernels[i].block_rows <= kQuickRowSteps; ++i) {
    const LoadedKernel& kernel = kernels[i];
    int64_t blocks = 0;
    int64_t steps = 0;
    for (const BatchEntry& entry : batch.entries) {
      const int64_t own =
          CeilDiv<int64_t>(int64_t{entry.queries.size()} * group, kernel.block_rows) * kv_heads;
      blocks += own;
      steps += own * CeilDiv(entry.tiles, kernel.step_tiles);
    }
    if (blocks <= kernel.workers && steps <= int64_t{kQuickRowSteps} / kernel.block_rows * kernel.workers)
      return i;
  }
  return kernels.size() - 1;
}

// The queries in the entry's last block, if they are few enough to cost less in a smaller kernel.
int32_t SpareQueries(const BatchEntry& entry, int32_t group, const AttendKernel& kernel) {
  const int64_t whole_rows = int64_t{entry.queries.size()} * group / kernel.block_rows * kernel.block_rows;
  const auto spare = static_cast<int32_t>(entry.queries.size() - whole_rows / group);
  return spare < entry.queries.size() && spare * group <= kernel.spare_rows ? spare : 0;
}

}  // namespace

std::vector<std::vector<BatchEntry>> Route(const Batch& batch, int32_t kv_heads,
                                           std::span<const LoadedKernel> kernels, bool by_rows_alone) {
  const int32_t group = batch.query_heads / kv_heads;
  const size_t largest = by_rows_alone ? kernels.size() - 1 : LargestKernel(batch, kv_heads, kernels);
  int64_t spared_tiles = 0;
  for (const BatchEntry& entry : batch.entries) {
    if (!by_rows_alone && kernels[largest].spare_rows > 0 && SpareQueries(entry, group, kernels[largest]) > 0)
      spared_tiles += int64_t{entry.tiles} * kv_heads;
  }
  const bool sparing = spared_tiles >= kMinSparedTiles * kernels[largest].workers;

  std::vector<std::vector<BatchEntry>> routes(kernels.size());
  const auto add = [&](BatchEntry entry, int32_t skipped, int32_t queries) {
    if (queries == 0) return;
    entry.first_token += skipped;
    entry.queries = {entry.queries.begin + skipped, entry.queries.begin + skipped + queries};
    size_t kernel = 0;
    while (kernel < largest && kernels[kernel].block_rows < int64_t{queries} * group) ++kernel;
    routes[kernel].push_back(entry);
  };
  for (const BatchEntry& entry : batch.entries) {
    const int32_t spare = sparing ? SpareQueries(entry, group, kernels[largest]) : 0;
    add(entry, 0, entry.queries.size() - spare);
    add(entry, entry.queries.size() - spare, spare);
  }
  return routes;
}

}  // namespace shardattn::cuda
