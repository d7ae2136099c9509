#include "kernels/cuda/plan_cache.h"

#include <algorithm>
#include <bit>

namespace shardattn::cuda {
namespace {

// Once either is reached, a new plan takes over the memory of the oldest.
constexpr size_t kMaxPlans = 32;
constexpr size_t kMaxBytes = size_t{16} << 20;

constexpr size_t kMinPlanBytes = size_t{64} << 10;

// A cascade takes three more launches, in which an H100 reads about this much.
constexpr size_t kMinSparedBytes = size_t{40} << 20;

}  // namespace

StatusOr<PlanCache> PlanCache::Create(const Gpu& gpu, const PoolShape& shape) {
  PlanCache cache(gpu, shape);
  for (const bool float8_queries : {false, true}) {
    for (const AttendKernel& kernel : ChooseKernels(shape, float8_queries, gpu.hopper)) {
      ASSIGN_OR_RETURN(cache.kernels_[float8_queries].emplace_back(), cache.Load(kernel));
    }
  }
  return cache;
}

StatusOr<LoadedKernel> PlanCache::Load(const AttendKernel& kernel) const {
  const auto* function = reinterpret_cast<const void*>(kernel.function);
  RETURN_IF_ERROR(ToStatus(
      cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes),
      "load an attention kernel"));
  int resident = 0;
  RETURN_IF_ERROR(ToStatus(
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, function, kernel.threads, kernel.shared_bytes),
      "size an attention kernel"));
  // A kernel that starts early takes whatever room comes free, so only a full grid is spread evenly.
  const int full = resident * gpu_.multiprocessors;
  const size_t dim = std::max<size_t>(
      {Gpu::kMinScratchDim, static_cast<size_t>(shape_.head_dim), static_cast<size_t>(shape_.value_dim)});
  const auto with_scratch = static_cast<int>(gpu_.scratch_channels / (2 * kernel.block_rows * dim));
  return LoadedKernel{kernel,
                      std::min({full, with_scratch, gpu_.options.workers > 0 ? gpu_.options.workers : full}),
                      static_cast<int64_t>(gpu_.scratch_channels / dim)};
}

StatusOr<const DevicePlan*> PlanCache::Find(const Batch& batch) {
  auto plan = std::ranges::find(plans_, batch, &DevicePlan::batch);
  if (plan == plans_.end()) {
    if (plans_.size() < kMaxPlans && capacity_ < kMaxBytes) plans_.emplace_back();
    plan = std::prev(plans_.end());
    RETURN_IF_ERROR(Make(batch, *plan));
  }
  plans_.splice(plans_.begin(), plans_, plan);
  return &*plan;
}

template <class T>
size_t PlanCache::Add(const std::vector<T>& array) {
  const size_t offset = CeilDiv(image_.size(), alignof(T)) * alignof(T);
  const auto added = std::as_bytes(std::span(array));
  image_.resize(offset);
  image_.append_range(added);
  return offset;
}

Status PlanCache::Make(const Batch& batch, DevicePlan& plan) {
  plan.batch.query_heads = 0;  // So that it matches no batch if this fails.
  image_.clear();
  Add(batch.tiles);
  plan.cascade = FindCascade(batch, shape_, gpu_.options.workers > 0 ? 0 : kMinSparedBytes);
  plan.passes = MakePasses(plan.cascade ? plan.cascade->rest : batch, batch.tiles);
  if (plan.cascade) {
    plan.stem_passes = MakePasses(plan.cascade->stems, batch.tiles);
    plan.gathered_offset = Add(plan.cascade->gathered);
    plan.joined_offset = Add(plan.cascade->joined);
    plan.links_offset = Add(plan.cascade->links);
  }
  RETURN_IF_ERROR(Upload(plan));
  plan.batch = batch;
  return absl::OkStatus();
}

std::vector<Pass> PlanCache::MakePasses(const Batch& batch, std::span<const Tile> tiles) {
  const std::vector<LoadedKernel>& kernels = kernels_[batch.float8_queries];
  const auto entries =
      Route(batch, shape_.kv_heads, kernels, shape_.deterministic || gpu_.options.by_rows_alone);
  std::vector<Pass> passes;
  for (size_t i = 0; i < kernels.size(); ++i) {
    const LoadedKernel& kernel = kernels[i];
    const PlanOptions options{.kv_heads = shape_.kv_heads,
                              .block_rows = kernel.block_rows,
                              .workers = kernel.workers,
                              .min_share = kernel.min_share,
                              .step_tiles = kernel.step_tiles,
                              .item_cost = kernel.item_cost,
                              .join_cost = kernel.join_cost,
                              .fixed_splits = shape_.deterministic};
    const auto few_blocks = [&](const BatchEntry& entry) {
      return int64_t{entry.queries.size()} * batch.query_heads <=
             int64_t{2} * kernel.block_rows * shape_.kv_heads;
    };
    for (std::span<const BatchEntry> rest = entries[i]; !rest.empty();) {
      const size_t count = EntriesThatFit(batch, rest, options, kernel.scratch_rows);
      Plan work = MakePlan(batch, rest.first(count), tiles, options);
      const bool streams = !work.joins.empty() && std::ranges::all_of(rest.first(count), few_blocks);
      passes.push_back({kernel, work.workers, work.longest, streams, Add(work.items), Add(work.joins),
                        std::move(work.joins)});
      rest = rest.subspan(count);
    }
  }
  return passes;
}

Status PlanCache::Upload(DevicePlan& plan) {
  if (image_.size() > plan.capacity) {
    const size_t capacity = std::bit_ceil(std::max(image_.size(), kMinPlanBytes));
    if (plan.memory != nullptr)
      RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(gpu_.queue.stream), "finish with a plan"));
    ASSIGN_OR_RETURN(plan.memory, AllocateDeviceMemory(capacity));
    capacity_ += capacity - std::exchange(plan.capacity, capacity);
  }
  // From pageable memory, this returns once the source has been staged.
  return ToStatus(cudaMemcpyAsync(plan.memory.get(), image_.data(), image_.size(), cudaMemcpyHostToDevice,
                                  gpu_.queue.stream),
                  "copy a plan");
}

}  // namespace shardattn::cuda
