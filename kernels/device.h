// The one interface in front of the CPU and CUDA backends.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/executor.h"
#include "base/status.h"
#include "kernels/batch.h"

namespace shardattn {

// The memory of one cache on one device. It must outlive the work queued on it, and not outlive its device.
class Pool {
 public:
  explicit Pool(const PoolShape& shape) : shape_(shape) {}
  virtual ~Pool() = default;

  const PoolShape& shape() const { return shape_; }

  // Queues writes, no two of which may touch the same slot. Rows are quantised to their plane's type.
  virtual Status Append(const RowLayouts& layouts, std::span<const TileRows> writes) = 0;

  // Queues copies of tokens out of the pool.
  virtual Status Read(const RowLayouts& layouts, std::span<const TileRows> reads) = 0;

  // Queues copies within the pool. None may read or write a slot that an earlier one writes.
  Status Copy(std::span<const TileCopy> copies);

  // How many values finished writes have had to clamp to their format's range.
  virtual uint64_t clamped_values() const = 0;

  // Queues attention. Every query row gets an output and an LSE; one that sees no key gets 0 and -inf.
  virtual Status Attend(const Batch& batch, std::span<const CallIo> calls) = 0;

 private:
  // At least 2 MiB within the device's reach, in which no queued work leaves anything for later work.
  virtual std::span<std::byte> scratch() = 0;

  const PoolShape shape_;
};

// Keeps a range of host memory within a device's reach. It must not outlive its device.
class Pin {
 public:
  virtual ~Pin() = default;
};

// Zeroed GPU memory that another process can map. It must not outlive its device.
struct SharedDeviceMemory {
  virtual ~SharedDeviceMemory() = default;

  std::span<std::byte> bytes;
  std::string handle;  // For CUDA IPC.
};

// Rough speeds, used only to cut long work into slices.
struct DeviceRates {
  double bytes_per_second;
  double flops_per_second;
};

struct DeviceMemoryUse {
  size_t used_bytes;  // By every process.
  size_t total_bytes;
};

// Runs queued work in order. The memory that the work points to must stay until WhenDone() reports.
// RESOURCE_EXHAUSTED leaves the device usable; INTERNAL does not.
//
// The calls that queue work must not be made concurrently. The rest is thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  virtual bool is_gpu() const = 0;
  virtual DeviceRates rates() const = 0;

  // Only a GPU that works has memory of its own.
  virtual std::optional<DeviceMemoryUse> memory() const { return std::nullopt; }

  // Slots that were never written hold anything, and never reach a result.
  virtual StatusOr<std::unique_ptr<Pool>> CreatePool(const PoolShape& shape) = 0;

  virtual StatusOr<std::unique_ptr<Pin>> PinHostMemory(std::span<std::byte> memory) = 0;

  virtual StatusOr<std::unique_ptr<SharedDeviceMemory>> CreateSharedMemory(size_t /*size*/) {
    return absl::FailedPreconditionError("the server has no GPU");
  }

  // Queues merge_attn_states.
  virtual Status Merge(const MergeJob& job) = 0;

  // Calls `done` on `executor`, where this must be called, once everything queued so far has finished.
  virtual void WhenDone(Executor& executor, std::move_only_function<void(Status)> done) = 0;
};

struct DeviceOptions {
  // CPU only: threads that compute, or 0 for one on each core that the process may use.
  int threads = 0;

  // How many workers the planner shares a batch among, or 0 for what suits the device.
  // Changes where sequences are split, and so the speed and the last bits of a result. With a number given,
  // even the smallest shared prefix is read once.
  int workers = 0;

  // GPU only: leaves out the Hopper kernels, and so runs what every other GPU does.
  bool portable = false;

  // GPU only: an entry's rows alone choose its kernel, so that a small batch can reach any of them.
  bool by_rows_alone = false;
};

// `name` is "cpu", "cuda:N", or "auto": the first GPU, or the CPU on a machine without one.
StatusOr<std::unique_ptr<Device>> OpenDevice(const std::string& name, const DeviceOptions& options = {});

// Whether the machine shows an NVIDIA GPU to this process, usable or not.
bool GpuPresent();

}  // namespace shardattn
