#include "kernels/cuda/cuda_device.h"

#include <mutex>
#include <vector>

#include "kernels/cuda/catalog.h"
#include "kernels/cuda/cuda_pool.h"
#include "kernels/cuda/gpu.h"

namespace shardattn::cuda {
namespace {

// Two parts of the largest block that a multiprocessor works on.
constexpr size_t kScratchChannelsPerMultiprocessor = 2 * 64 * (kMaxLatentDim + kMaxRopeDim);

StatusOr<Gpu> OpenGpu(int index, const DeviceOptions& options) {
  Gpu gpu;
  gpu.index = index;
  RETURN_IF_ERROR(gpu.Select());
  cudaDeviceProp properties{};
  RETURN_IF_ERROR(ToStatus(cudaGetDeviceProperties(&properties, index), "describe the GPU"));
  gpu.name = absl::StrCat("cuda:", index, " (", properties.name, ")");
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(
          &attributes, reinterpret_cast<const void*>(decode::LatentKernels()[0].function)) != cudaSuccess) {
    return Error(StatusCode::kFailedPrecondition, "this build has no kernels for sm_", properties.major,
                 properties.minor, "; for sm_80 and later, build with CUDAARCHS=", properties.major,
                 properties.minor);
  }
  gpu.multiprocessors = properties.multiProcessorCount;
  gpu.options = options;
  gpu.hopper = properties.major == 9 && !options.portable;

  ASSIGN_OR_RETURN(gpu.stream, CreateStream());
  // What counts is what the kernels were compiled for: older code does not wait for its predecessor.
  gpu.queue = {gpu.stream.get(), attributes.ptxVersion >= 90};

  const size_t channels = gpu.scratch_channels = kScratchChannelsPerMultiprocessor * gpu.multiprocessors;
  const size_t floats = channels + (gpu.hopper ? kTotalsPerWorker * gpu.multiprocessors : 0);
  ASSIGN_OR_RETURN(gpu.scratch_memory, AllocateDeviceMemory(floats * sizeof(float) +
                                                            channels / Gpu::kMinScratchDim * sizeof(Mass)));
  auto* values = reinterpret_cast<float*>(gpu.scratch_memory.get());
  gpu.scratch = {
      .values = values, .masses = reinterpret_cast<Mass*>(values + floats), .totals = values + channels};
  ASSIGN_OR_RETURN(gpu.staged_queries, AllocateDeviceMemory(channels * sizeof(uint16_t)));
  ASSIGN_OR_RETURN(gpu.cascade_memory, AllocateDeviceMemory(CascadeMemory::kBytes));
  gpu.mirror = std::make_unique<Mirror>(gpu.queue.stream);
  RETURN_IF_ERROR(gpu.mirror->Reserve());  // So that an append never has to allocate.
  return gpu;
}

class HostPin final : public Pin {
 public:
  HostPin(const Gpu& gpu, std::byte* memory) : gpu_(gpu), memory_(memory) {}
  ~HostPin() override { gpu_.Select().IgnoreError(); }

 private:
  const Gpu& gpu_;
  std::unique_ptr<std::byte, Destroyer<cudaHostUnregister>> memory_;
};

struct IpcMemory final : SharedDeviceMemory {
  explicit IpcMemory(const Gpu& gpu) : gpu(gpu) {}
  ~IpcMemory() override { gpu.Select().IgnoreError(); }

  const Gpu& gpu;
  DeviceMemory memory;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(Gpu gpu) : gpu_(std::move(gpu)) {}

  cudaStream_t stream() const { return gpu_.queue.stream; }

  std::string name() const override { return gpu_.name; }
  bool is_gpu() const override { return true; }

  DeviceRates rates() const override {
    return {.bytes_per_second = 23e9 * gpu_.multiprocessors,
            .flops_per_second = (gpu_.hopper ? 5e12 : 1.8e12) * gpu_.multiprocessors};
  }

  std::optional<DeviceMemoryUse> memory() const override {
    size_t free = 0;
    size_t total = 0;
    if (!gpu_.Select().ok() || cudaMemGetInfo(&free, &total) != cudaSuccess) return std::nullopt;
    return DeviceMemoryUse{total - free, total};
  }

  StatusOr<std::unique_ptr<Pool>> CreatePool(const PoolShape& shape) override {
    return cuda::CreatePool(gpu_, shape);
  }

  StatusOr<std::unique_ptr<Pin>> PinHostMemory(std::span<std::byte> memory) override {
    RETURN_IF_ERROR(gpu_.Select());
    RETURN_IF_ERROR(
        ToStatus(cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterMapped), "pin host memory"));
    return std::make_unique<HostPin>(gpu_, memory.data());
  }

  StatusOr<std::unique_ptr<SharedDeviceMemory>> CreateSharedMemory(size_t size) override {
    RETURN_IF_ERROR(gpu_.Select());
    auto shared = std::make_unique<IpcMemory>(gpu_);
    ASSIGN_OR_RETURN(shared->memory, AllocateDeviceMemory(size));
    shared->bytes = {shared->memory.get(), size};
    // It may have held another caller's pages.
    RETURN_IF_ERROR(
        ToStatus(cudaMemsetAsync(shared->memory.get(), 0, size, stream()), "clear shared memory"));
    RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(stream()), "clear shared memory"));
    cudaIpcMemHandle_t handle;
    RETURN_IF_ERROR(ToStatus(cudaIpcGetMemHandle(&handle, shared->memory.get()), "share memory"));
    shared->handle.assign(handle.reserved, sizeof handle.reserved);
    return shared;
  }

  Status Merge(const MergeJob& given) override {
    RETURN_IF_ERROR(gpu_.Select());
    MergeJob job = given;
    RETURN_IF_ERROR(gpu_.mirror->Redirect(std::array{Mirror::Array(job.sinks, job.heads)}));
    return ToStatus(LaunchMerge(gpu_.queue, job), "start a merge");
  }

  // Polling answers tens of microseconds sooner than a host callback or a blocking wait.
  void WhenDone(Executor& executor, std::move_only_function<void(Status)> done) override {
    executor.PollUntil([this, event = RecordEvent(), done = std::move(done)]() mutable {
      if (!event.ok()) {
        done(event.status());
        return true;
      }
      const cudaError_t state = cudaEventQuery(event->get());
      if (state == cudaErrorNotReady) return false;
      Recycle(*std::move(event));
      done(ToStatus(state, "run a kernel"));
      return true;
    });
  }

 private:
  StatusOr<Event> RecordEvent() {
    RETURN_IF_ERROR(gpu_.Select());
    ASSIGN_OR_RETURN(Event event, TakeEvent());
    RETURN_IF_ERROR(ToStatus(cudaEventRecord(event.get(), stream()), "record an event"));
    return event;
  }

  StatusOr<Event> TakeEvent() {
    const std::scoped_lock lock(mutex_);
    if (spare_events_.empty()) return CreateEvent();
    Event event = std::move(spare_events_.back());
    spare_events_.pop_back();
    return event;
  }

  void Recycle(Event event) {
    const std::scoped_lock lock(mutex_);
    spare_events_.push_back(std::move(event));
  }

  const Gpu gpu_;
  std::mutex mutex_;
  std::vector<Event> spare_events_;
};

}  // namespace

StatusOr<std::unique_ptr<Device>> OpenDevice(int index, const DeviceOptions& options) {
  StatusOr<Gpu> gpu = OpenGpu(index, options);
  if (!gpu.ok()) return Error(gpu.status().code(), "cannot use cuda:", index, ": ", gpu.status().message());
  return std::make_unique<CudaDevice>(*std::move(gpu));
}

CUstream_st* StreamOf(Device& device) { return dynamic_cast<CudaDevice&>(device).stream(); }

}  // namespace shardattn::cuda
