#include "kernels/cpu/cpu_device.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>

#include "base/cores.h"
#include "base/mapping.h"
#include "kernels/cpu/attend.h"
#include "kernels/cpu/merge.h"
#include "kernels/cpu/pages.h"
#include "kernels/cpu/work_queue.h"

namespace shardattn::cpu {
namespace {

// Threads take shares as they come free, so several shares each even out cores that are busy or slow.
constexpr int kSharesPerThread = 4;

// Less work than this is not worth waking another thread for.
constexpr int kMinShareTiles = 16;
constexpr int64_t kMergeShareValues = 1 << 17;

constexpr size_t kMinSparedBytes = size_t{1} << 20;  // For a cascade.

size_t UsableRam() {
  const size_t machine = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  size_t container = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> container ? std::min(machine, container) : machine;
}

void GatherQueries(const Cascade& cascade, const CascadeMemory& memory, std::span<const CallIo> calls) {
  std::byte* to = memory.queries;
  for (const auto [call, token] : cascade.gathered)
    to = std::copy_n(calls[call].q + token * cascade.query_bytes, cascade.query_bytes, to);
  const int32_t heads = cascade.stems.query_heads;
  for (size_t call = 0; call < calls.size(); ++call) {
    for (int32_t head = 0; calls[call].heads != nullptr && head < heads; ++head)
      memory.terms[call * heads + head] = {.q_scale = calls[call].heads[head].q_scale};
  }
}

class CpuPool final : public Pool {
 public:
  CpuPool(const PoolShape& shape, Mapping pages, WorkQueue& queue, int forced_workers,
          std::atomic<size_t>& pool_bytes)
      : Pool(shape),
        pages_(std::move(pages)),
        queue_(queue),
        forced_workers_(forced_workers),
        pool_bytes_(pool_bytes) {
    pool_bytes_ += shape.bytes();
  }
  ~CpuPool() override { pool_bytes_ -= shape().bytes(); }

  Status Append(const RowLayouts& layouts, std::span<const TileRows> writes) override {
    queue_.Add(std::ssize(writes), [this, layouts, writes = std::vector(std::from_range, writes)](int64_t i) {
      clamped_values_ += WriteTile(pages_.bytes().data(), shape(), layouts, writes[i]);
    });
    return absl::OkStatus();
  }

  Status Read(const RowLayouts& layouts, std::span<const TileRows> reads) override {
    queue_.Add(std::ssize(reads), [this, layouts, reads = std::vector(std::from_range, reads)](int64_t i) {
      ReadTile(pages_.bytes().data(), shape(), layouts, reads[i]);
    });
    return absl::OkStatus();
  }

  uint64_t clamped_values() const override { return clamped_values_; }

  Status Attend(const Batch& batch, std::span<const CallIo> calls) override {
    std::optional<Cascade> found = FindCascade(batch, shape(), forced_workers_ > 0 ? 0 : kMinSparedBytes);
    if (!found) {
      Run(batch, batch.tiles, {calls.begin(), calls.end()});
      return absl::OkStatus();
    }
    const auto cascade = std::make_shared<const Cascade>(*std::move(found));
    const CascadeMemory memory = cascade->Divide(scratch().data());
    const std::vector own_calls(std::from_range, calls);
    queue_.Add(1, [=](int64_t /*index*/) { GatherQueries(*cascade, memory, own_calls); });
    for (const bool stems : {true, false}) {
      std::vector<CallIo> redirected = own_calls;
      cascade->Redirect(redirected, stems, memory);
      Run(stems ? cascade->stems : cascade->rest, batch.tiles, std::move(redirected));
    }
    queue_.Add(std::ssize(cascade->joined), [=](int64_t i) {
      JoinStems(*cascade, memory, cascade->joined[i], own_calls[cascade->joined[i].to.call]);
    });
    return absl::OkStatus();
  }

 private:
  void Run(const Batch& batch, const std::vector<Tile>& tiles, std::vector<CallIo> calls) {
    const PlanOptions options{
        .kv_heads = shape().kv_heads,
        .block_rows = kBlockRows,
        .workers = forced_workers_ > 0 ? forced_workers_ : kSharesPerThread * queue_.threads(),
        .min_share = forced_workers_ > 0 ? 1 : kMinShareTiles,
        .fixed_splits = shape().deterministic};
    Plan plan = MakePlan(batch, batch.entries, tiles, options);
    const size_t scratch_rows = plan.scratch_rows;
    const auto launch = std::make_shared<Launch>(
        Launch{.pool = pages_.bytes().data(),
               .shape = shape(),
               .batch = {batch.query_heads, batch.float8_queries, batch.mask, {}, tiles},
               .heads = {batch.query_heads, shape().kv_heads},
               .calls = std::move(calls),
               .plan = std::move(plan),
               .scratch_values = std::vector<float>(scratch_rows * shape().value_dim),
               .scratch_masses = std::vector<Mass>(scratch_rows)});
    queue_.Add(launch->plan.workers, [launch](int64_t worker) {
      for (int64_t i = worker; i != WorkItem::kNone; i = launch->plan.items[i].next)
        AttendItem(*launch, launch->plan.items[i]);
    });
    queue_.Add(std::ssize(launch->plan.joins),
               [launch](int64_t i) { JoinSplits(*launch, launch->plan.joins[i]); });
  }

  std::span<std::byte> scratch() override { return pages_.bytes().last(CascadeMemory::kBytes); }

  const Mapping pages_;  // And then the scratch memory.
  WorkQueue& queue_;
  const int forced_workers_;
  std::atomic<size_t>& pool_bytes_;
  std::atomic<uint64_t> clamped_values_ = 0;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const DeviceOptions& options)
      : forced_workers_(options.workers), queue_(options.threads > 0 ? options.threads : UsableCores()) {}

  std::string name() const override { return absl::StrCat("cpu (", queue_.threads(), " threads)"); }
  bool is_gpu() const override { return false; }

  DeviceRates rates() const override {
    return {.bytes_per_second = 5e9 * queue_.threads(), .flops_per_second = 50e9 * queue_.threads()};
  }

  StatusOr<std::unique_ptr<Pool>> CreatePool(const PoolShape& shape) override {
    // Pages take up RAM only as they fill, so the kernel would grant any size now and kill the process later.
    const size_t ram = UsableRam();
    const size_t taken = pool_bytes_;
    if (taken + shape.bytes() > ram) {
      return Error(StatusCode::kResourceExhausted, "cannot allocate ", shape.bytes(),
                   " bytes: the machine or container has ", ram, ", of which other caches take ", taken);
    }
    ASSIGN_OR_RETURN(Mapping pages,
                     Mapping::Anonymous(CeilDiv<size_t>(shape.bytes(), 256) * 256 + CascadeMemory::kBytes));
    return std::make_unique<CpuPool>(shape, std::move(pages), queue_, forced_workers_, pool_bytes_);
  }

  StatusOr<std::unique_ptr<Pin>> PinHostMemory(std::span<std::byte> /*memory*/) override {
    return std::make_unique<Pin>();
  }

  Status Merge(const MergeJob& job) override {
    const int64_t share = CeilDiv<int64_t>(kMergeShareValues, job.dim * (std::ssize(job.states) + 1));
    queue_.Add(CeilDiv(job.rows, share),
               [job, share](int64_t i) { MergeRows(job, i * share, std::min(share, job.rows - i * share)); });
    return absl::OkStatus();
  }

  void WhenDone(Executor& executor, std::move_only_function<void(Status)> done) override {
    queue_.Add(1, [&executor, done = std::move(done)](int64_t /*index*/) mutable {
      executor.Post([done = std::move(done)]() mutable { done(absl::OkStatus()); });
    });
  }

 private:
  const int forced_workers_;
  std::atomic<size_t> pool_bytes_ = 0;
  WorkQueue queue_;
};

}  // namespace

std::unique_ptr<Device> OpenDevice(const DeviceOptions& options) {
  return std::make_unique<CpuDevice>(options);
}

}  // namespace shardattn::cpu
