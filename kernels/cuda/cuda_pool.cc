#include "kernels/cuda/cuda_pool.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

namespace shardattn::cuda {
namespace {

struct Variant {
  DecodeKernel kernel;
  int workers;  // Thread blocks that the GPU runs at once.
};
using Variants = std::array<Variant, kDecodeVariants>;

StatusOr<Variants> LoadVariants(const Gpu& gpu, const PoolShape& shape) {
  const auto find = shape.dtype == DType::kBFloat16 ? BFloat16DecodeKernel : Float16DecodeKernel;
  Variants variants{};
  for (int i = 0; i < kDecodeVariants; ++i) {
    const DecodeKernel kernel = find(std::max(shape.head_dim, shape.value_dim), i);
    const auto* function = reinterpret_cast<const void*>(kernel.function);
    RETURN_IF_ERROR(ToStatus(
        cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes),
        "load the decode kernel"));
    int resident = 0;
    RETURN_IF_ERROR(ToStatus(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                                 &resident, function, kDecodeThreads, kernel.shared_bytes),
                             "size the decode kernel"));
    // A kernel that starts early takes whatever room comes free, so only a full grid is spread evenly.
    const int workers = gpu.forced_workers > 0 ? gpu.forced_workers : resident * gpu.multiprocessors;
    variants[i] = {kernel, std::min(workers, gpu.max_workers)};
  }
  return variants;
}

// Arrays laid end to end, so that they reach the GPU in one copy.
class PlanImage {
 public:
  // Returns the array's offset.
  template <class T>
  size_t Add(const std::vector<T>& array) {
    const size_t offset = CeilDiv(bytes_.size(), alignof(T)) * alignof(T);
    const auto added = std::as_bytes(std::span(array));
    bytes_.resize(offset);
    bytes_.insert(bytes_.end(), added.begin(), added.end());
    return offset;
  }

  std::span<const std::byte> bytes() const { return bytes_; }

 private:
  std::vector<std::byte> bytes_;
};

class CudaPool final : public Pool {
 public:
  CudaPool(const Gpu& gpu, const PoolShape& shape, DeviceMemory pages, const Variants& variants)
      : Pool(shape), gpu_(gpu), pages_(std::move(pages)), variants_(variants) {}

  Status Append(std::span<const TileWrite> writes) override {
    RETURN_IF_ERROR(gpu_.Select());
    return ToStatus(LaunchAppend(gpu_.queue, pages_.get(), shape(), writes), "start append");
  }

  Status Attend(const Batch& batch, std::span<const CallIo> calls) override {
    RETURN_IF_ERROR(gpu_.Select());
    if (batch != planned_) RETURN_IF_ERROR(Replan(batch));
    AttendParams params{.items = nullptr,
                        .joins = nullptr,
                        .tiles = InPlan<Tile>(0),
                        .tile_count = static_cast<int32_t>(batch.tiles.size()),
                        .pool = pages_.get(),
                        .shape = shape(),
                        .strides = shape().strides(),
                        .scratch = gpu_.scratch,
                        .heads = {batch.query_heads, shape().kv_heads},
                        .mask = batch.mask,
                        .calls = {}};
    std::ranges::copy(calls, params.calls);
    for (const Pass& pass : passes_) {
      params.items = InPlan<WorkItem>(pass.items_offset);
      params.joins = InPlan<Join>(pass.joins_offset);
      RETURN_IF_ERROR(ToStatus(Launch(gpu_.queue, pass.kernel.function, pass.workers, kDecodeThreads,
                                      pass.kernel.shared_bytes, params),
                               "start attention"));
      if (!pass.joins.empty())
        RETURN_IF_ERROR(ToStatus(LaunchJoin(gpu_.queue, params, pass.joins), "start a join"));
    }
    return absl::OkStatus();
  }

 private:
  // The entries that one variant of the kernel serves.
  struct Pass {
    DecodeKernel kernel;
    int workers;
    size_t items_offset;
    size_t joins_offset;
    std::vector<Join> joins;
  };

  template <class T>
  const T* InPlan(size_t offset) const {
    return reinterpret_cast<const T*>(plan_memory_.get() + offset);
  }

  Status Replan(const Batch& batch) {
    planned_ = {};
    passes_.clear();
    std::array<std::vector<BatchEntry>, kDecodeVariants> entries;
    for (const BatchEntry& entry : batch.entries) {
      const int64_t rows = int64_t{entry.queries.size()} * (batch.query_heads / shape().kv_heads);
      int variant = 0;
      while (variant + 1 < kDecodeVariants && variants_[variant].kernel.block_rows < rows) ++variant;
      if (rows > 0) entries[variant].push_back(entry);
    }

    PlanImage image;
    image.Add(batch.tiles);
    for (int i = 0; i < kDecodeVariants; ++i) {
      if (entries[i].empty()) continue;
      const Variant& variant = variants_[i];
      Plan plan = MakePlan(batch, entries[i],
                           {.kv_heads = shape().kv_heads,
                            .block_rows = variant.kernel.block_rows,
                            .workers = variant.workers,
                            .min_share = 1});
      passes_.push_back({variant.kernel, plan.workers, image.Add(plan.items), image.Add(plan.joins),
                         std::move(plan.joins)});
    }
    RETURN_IF_ERROR(Upload(image.bytes()));
    planned_ = batch;
    return absl::OkStatus();
  }

  Status Upload(std::span<const std::byte> image) {
    if (image.size() > plan_capacity_) {
      const size_t capacity = std::bit_ceil(std::max<size_t>(image.size(), 1 << 20));
      RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(gpu_.queue.stream), "finish with a plan"));
      ASSIGN_OR_RETURN(plan_memory_, AllocateDeviceMemory(capacity));
      plan_capacity_ = capacity;
    }
    // From pageable memory, this returns once the source has been staged.
    return ToStatus(cudaMemcpyAsync(plan_memory_.get(), image.data(), image.size(), cudaMemcpyHostToDevice,
                                    gpu_.queue.stream),
                    "copy a plan");
  }

  const Gpu& gpu_;
  const DeviceMemory pages_;
  const Variants variants_;

  // The latest plan, which the next layer of the same step finds ready. Its image starts with the tiles.
  Batch planned_;
  std::vector<Pass> passes_;
  DeviceMemory plan_memory_;
  size_t plan_capacity_ = 0;
};

}  // namespace

StatusOr<std::unique_ptr<Pool>> CreatePool(const Gpu& gpu, const PoolShape& shape) {
  RETURN_IF_ERROR(gpu.Select());
  ASSIGN_OR_RETURN(const Variants variants, LoadVariants(gpu, shape));
  ASSIGN_OR_RETURN(DeviceMemory pages, AllocateDeviceMemory(shape.bytes()));
  return std::make_unique<CudaPool>(gpu, shape, std::move(pages), variants);
}

}  // namespace shardattn::cuda
