// Runs one suite on every backend: the GPU, and the CPU with each instruction set that it has.
#pragma once

#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "kernels/device.h"

namespace shardattn::testing {

struct Backend {
  std::string name;
  std::string device;
  int64_t highway_target;  // 0 for the best.
  bool portable = false;
};

inline void PrintTo(const Backend& backend, std::ostream* out) { *out << backend.name; }

inline std::vector<Backend> Devices() { return {{"cpu", "cpu", 0}, {"gpu", "cuda:0", 0}}; }

// Also a GPU as it is without the Hopper kernels.
inline std::vector<Backend> DevicesAndKernels() {
  std::vector<Backend> backends = Devices();
  backends.push_back({"gpu_portable", "cuda:0", 0, true});
  return backends;
}

inline std::vector<Backend> DevicesAndInstructionSets() {
  std::vector<Backend> backends = DevicesAndKernels();
  const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  for (size_t i = 1; i < targets.size(); ++i) {
    backends.push_back({std::string("cpu_") + hwy::TargetName(targets[i]), "cpu", targets[i]});
  }
  return backends;
}

class BackendTest : public ::testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (on_gpu() && !GpuPresent()) GTEST_SKIP() << "no GPU";
    hwy::SetSupportedTargetsForTest(GetParam().highway_target);
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  static const std::string& device() { return GetParam().device; }
  static DeviceOptions options(int workers = 0, bool by_rows_alone = true) {
    return {.workers = workers, .portable = GetParam().portable, .by_rows_alone = by_rows_alone};
  }
  static bool on_gpu() { return device() != "cpu"; }
};

}  // namespace shardattn::testing

#define RUN_ON(suite, backends) \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::ValuesIn(backends), ::testing::PrintToStringParamName())
