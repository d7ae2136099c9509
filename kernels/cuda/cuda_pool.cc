#include "kernels/cuda/cuda_pool.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "kernels/cuda/hopper/tensor_maps.h"
#include "kernels/cuda/plan_cache.h"

namespace shardattn::cuda {
namespace {

// Below both of these, reading a block's queries again for each part costs less than one more launch.
constexpr int kMinPartsToStage = 64;
constexpr size_t kMinRereadBytesToStage = size_t{512} << 10;

bool ShouldStageQueries(const Pass& pass, const AttendParams& params) {
  const auto most_split = std::ranges::max_element(pass.joins, {}, &Join::parts);
  size_t reread = 0;
  for (const Join& join : pass.joins)
    reread += size_t{params.query_bytes()} * join.block.rows * (join.parts - 1);
  if (reread == 0 || (most_split->parts < kMinPartsToStage && reread < kMinRereadBytesToStage)) return false;
  cudaPointerAttributes memory{};
  return cudaPointerGetAttributes(&memory, params.calls[most_split->block.call].q) == cudaSuccess &&
         memory.type == cudaMemoryTypeHost;
}

Status MirrorTermsAndMasks(Mirror& mirror, const Batch& batch, std::span<CallIo> calls) {
  std::vector<Mirror::Array> arrays;
  for (size_t i = 0; i < calls.size(); ++i) {
    CallIo& call = calls[i];
    if (call.heads != nullptr) arrays.emplace_back(call.heads, batch.query_heads);
    if (call.custom_mask == nullptr) continue;
    size_t tokens = 0;
    for (const BatchEntry& entry : batch.entries) {
      if (std::cmp_equal(entry.call, i)) tokens = entry.first_token + entry.queries.size();
    }
    arrays.emplace_back(call.custom_mask, tokens * call.custom_mask_stride);
  }
  return mirror.Redirect(arrays);
}

class CudaPool final : public Pool {
 public:
  CudaPool(const Gpu& gpu, const PoolShape& shape, PlanCache plans)
      : Pool(shape), gpu_(gpu), plans_(std::move(plans)) {}
  ~CudaPool() override { gpu_.Select().IgnoreError(); }

  Status Allocate() {
    const size_t size = shape().bytes() + sizeof *view_.holds_huge;
    ASSIGN_OR_RETURN(pages_, AllocateDeviceMemory(size));
    ASSIGN_OR_RETURN(clamped_values_, AllocateHostCounter());
    view_ = {pages_.get(), clamped_values_.get(), reinterpret_cast<uint32_t*>(pages_.get() + shape().bytes()),
             shape(), shape().layout()};
    // Kernels load the scales of unused slots, which would look like a fault to a memory checker.
    RETURN_IF_ERROR(ToStatus(cudaMemsetAsync(pages_.get(), 0, size, gpu_.queue.stream), "clear a pool"));
    if (gpu_.hopper) {
      ASSIGN_OR_RETURN(tensor_maps_, hopper::MakeTensorMaps(view_, gpu_.queue.stream));
    }
    return ToStatus(cudaStreamSynchronize(gpu_.queue.stream), "set up a pool");
  }

  Status Append(const RowLayouts& given, std::span<const TileRows> writes) override {
    RETURN_IF_ERROR(gpu_.Select());
    RowLayouts layouts = given;
    RETURN_IF_ERROR(gpu_.mirror->Redirect(std::array{Mirror::Array(layouts[0].scales, shape().kv_heads),
                                                     Mirror::Array(layouts[1].scales, shape().kv_heads)}));
    return ToStatus(LaunchAppend(gpu_.queue, view_, layouts, writes), "start append");
  }

  Status Read(const RowLayouts& layouts, std::span<const TileRows> reads) override {
    RETURN_IF_ERROR(gpu_.Select());
    return ToStatus(LaunchRead(gpu_.queue, view_, layouts, reads), "start a read");
  }

  uint64_t clamped_values() const override { return std::atomic_ref(*clamped_values_).load(); }

  Status Attend(const Batch& batch, std::span<const CallIo> given) override {
    RETURN_IF_ERROR(gpu_.Select());
    absl::InlinedVector<CallIo, kMaxCallsPerLaunch> calls(given.begin(), given.end());
    RETURN_IF_ERROR(MirrorTermsAndMasks(*gpu_.mirror, batch, calls));
    ASSIGN_OR_RETURN(const DevicePlan* plan, plans_.Find(batch));
    AttendParams params{.items = nullptr,
                        .joins = nullptr,
                        .tiles = plan->At<Tile>(0),
                        .last_tile = std::max(0, static_cast<int32_t>(batch.tiles.size()) - 1),
                        .float8_queries = batch.float8_queries,
                        .streams = false,
                        .pool = view_,
                        .tensor_maps = reinterpret_cast<const CUtensorMap*>(tensor_maps_.get()),
                        .scratch = gpu_.scratch,
                        .staged_queries = nullptr,
                        .heads = {batch.query_heads, shape().kv_heads},
                        .mask = batch.mask,
                        .calls = {}};
    std::ranges::copy(calls, params.calls);
    if (!plan->cascade) return Run(*plan, plan->passes, params);

    const Cascade& cascade = *plan->cascade;
    CascadeParams ends{.gathered = plan->At<CallToken>(plan->gathered_offset),
                       .joined = plan->At<JoinedToken>(plan->joined_offset),
                       .links = plan->At<int32_t>(plan->links_offset),
                       .memory = cascade.Divide(gpu_.cascade_memory.get()),
                       .query_bytes = static_cast<uint32_t>(cascade.query_bytes),
                       .heads = batch.query_heads,
                       .dim = shape().value_dim,
                       .calls = {}};
    std::ranges::copy(calls, ends.calls);
    RETURN_IF_ERROR(
        ToStatus(LaunchGatherQueries(gpu_.queue, ends, cascade.gathered.size()), "gather queries"));
    for (const bool stems : {true, false}) {
      std::ranges::copy(calls, params.calls);
      cascade.Redirect(std::span(params.calls, calls.size()), stems, ends.memory);
      params.mask = stems ? cascade.stems.mask : batch.mask;
      RETURN_IF_ERROR(Run(*plan, stems ? plan->stem_passes : plan->passes, params));
    }
    return ToStatus(LaunchJoinStems(gpu_.queue, ends, cascade.joined.size()), "join shared prefixes");
  }

 private:
  Status Run(const DevicePlan& plan, std::span<const Pass> passes, AttendParams& params) const {
    for (const Pass& pass : passes) {
      params.items = plan.At<WorkItem>(pass.items_offset);
      params.joins = plan.At<Join>(pass.joins_offset);
      params.streams = pass.streams;
      params.staged_queries = ShouldStageQueries(pass, params) ? gpu_.staged_queries.get() : nullptr;
      if (params.staged_queries != nullptr)
        RETURN_IF_ERROR(ToStatus(LaunchStageQueries(gpu_.queue, params, pass.joins), "stage queries"));
      RETURN_IF_ERROR(ToStatus(Launch(gpu_.queue, pass.kernel.function, pass.workers, pass.kernel.threads,
                                      pass.kernel.shared_bytes, params),
                               "start attention"));
      if (!pass.joins.empty())
        RETURN_IF_ERROR(ToStatus(LaunchJoin(gpu_.queue, params, pass.joins, pass.longest), "start a join"));
    }
    return absl::OkStatus();
  }

  std::span<std::byte> scratch() override {
    return {reinterpret_cast<std::byte*>(gpu_.scratch.values), gpu_.scratch_channels * sizeof(float)};
  }

  const Gpu& gpu_;
  DeviceMemory pages_;
  HostCounter clamped_values_;
  DeviceMemory tensor_maps_;
  PoolView view_{};
  PlanCache plans_;
};

}  // namespace

StatusOr<std::unique_ptr<Pool>> CreatePool(const Gpu& gpu, const PoolShape& shape) {
  RETURN_IF_ERROR(gpu.Select());
  ASSIGN_OR_RETURN(PlanCache plans, PlanCache::Create(gpu, shape));
  auto pool = std::make_unique<CudaPool>(gpu, shape, std::move(plans));
  RETURN_IF_ERROR(pool->Allocate());
  return pool;
}

}  // namespace shardattn::cuda
