#include "kernels/cuda/cuda_pool.h"

#include <algorithm>

#include "kernels/cuda/plan_cache.h"

namespace shardattn::cuda {
namespace {

// With fewer parts than this to a block, reading its queries again costs less than one more launch.
constexpr int kMinPartsToStage = 64;

bool ShouldStageQueries(const Pass& pass, std::span<const CallIo> calls) {
  const auto most_split = std::ranges::max_element(pass.joins, {}, &Join::parts);
  if (most_split == pass.joins.end() || most_split->parts < kMinPartsToStage) return false;
  cudaPointerAttributes memory{};
  return cudaPointerGetAttributes(&memory, calls[most_split->block.call].q) == cudaSuccess &&
         memory.type == cudaMemoryTypeHost;
}

class CudaPool final : public Pool {
 public:
  CudaPool(const Gpu& gpu, const PoolShape& shape, DeviceMemory pages, PlanCache plans)
      : Pool(shape), gpu_(gpu), pages_(std::move(pages)), plans_(std::move(plans)) {}

  Status Append(std::span<const TileWrite> writes) override {
    RETURN_IF_ERROR(gpu_.Select());
    return ToStatus(LaunchAppend(gpu_.queue, pages_.get(), shape(), writes), "start append");
  }

  Status Attend(const Batch& batch, std::span<const CallIo> calls) override {
    RETURN_IF_ERROR(gpu_.Select());
    ASSIGN_OR_RETURN(const DevicePlan* plan, plans_.Find(batch));
    AttendParams params{.items = nullptr,
                        .joins = nullptr,
                        .tiles = plan->At<Tile>(0),
                        .tile_count = static_cast<int32_t>(batch.tiles.size()),
                        .pool = pages_.get(),
                        .shape = shape(),
                        .strides = shape().strides(),
                        .scratch = gpu_.scratch,
                        .staged_queries = nullptr,
                        .heads = {batch.query_heads, shape().kv_heads},
                        .mask = batch.mask,
                        .calls = {}};
    std::ranges::copy(calls, params.calls);
    for (const Pass& pass : plan->passes) {
      params.items = plan->At<WorkItem>(pass.items_offset);
      params.joins = plan->At<Join>(pass.joins_offset);
      params.staged_queries = ShouldStageQueries(pass, calls) ? gpu_.staged_queries.get() : nullptr;
      if (params.staged_queries != nullptr)
        RETURN_IF_ERROR(ToStatus(LaunchStageQueries(gpu_.queue, params, pass.joins), "stage queries"));
      RETURN_IF_ERROR(ToStatus(Launch(gpu_.queue, pass.kernel.function, pass.workers, kDecodeThreads,
                                      pass.kernel.shared_bytes, params),
                               "start attention"));
      if (!pass.joins.empty())
        RETURN_IF_ERROR(ToStatus(LaunchJoin(gpu_.queue, params, pass.joins), "start a join"));
    }
    return absl::OkStatus();
  }

 private:
  const Gpu& gpu_;
  const DeviceMemory pages_;
  PlanCache plans_;
};

}  // namespace

StatusOr<std::unique_ptr<Pool>> CreatePool(const Gpu& gpu, const PoolShape& shape) {
  RETURN_IF_ERROR(gpu.Select());
  ASSIGN_OR_RETURN(PlanCache plans, PlanCache::Create(gpu, shape));
  ASSIGN_OR_RETURN(DeviceMemory pages, AllocateDeviceMemory(shape.bytes()));
  return std::make_unique<CudaPool>(gpu, shape, std::move(pages), std::move(plans));
}

}  // namespace shardattn::cuda
