#include "kernels/device.h"

#include <cstdlib>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"

namespace shardattn {

bool GpuPresent() {
  // CUDA cannot say: it reports a missing driver and a broken one alike.
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  const bool hidden = visible != nullptr && (visible[0] == '\0' || visible[0] == '-');
  return !hidden && std::filesystem::exists("/dev/nvidiactl");
}

StatusOr<std::unique_ptr<Device>> OpenDevice(const std::string& name, const DeviceOptions& options) {
  if (name == "auto") return OpenDevice(GpuPresent() ? "cuda:0" : "cpu", options);
  if (name == "cpu") return cpu::OpenDevice(options);
  absl::string_view digits = name;
  int index = 0;
  if (!absl::ConsumePrefix(&digits, "cuda:") || !absl::SimpleAtoi(digits, &index) || index < 0) {
    return Invalid("device \"", name, "\" is not auto, cpu or cuda:N");
  }
#ifdef SHARDATTN_CUDA
  return cuda::OpenDevice(index, options);
#else
  return Error(
      StatusCode::kFailedPrecondition, "cannot use ", name,
      ": this build has no CUDA; install the CUDA Toolkit and build again, or choose the device cpu");
#endif
}

}  // namespace shardattn
