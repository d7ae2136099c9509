// What all the pools of one GPU share.
#pragma once

#include <string>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/mirror.h"
#include "kernels/cuda/runtime.h"
#include "kernels/device.h"

namespace shardattn::cuda {

struct Gpu {
  // The current device belongs to the calling thread, so every entry point starts with this. So does a
  // destructor that frees, or a new thread would make a context on GPU 0.
  Status Select() const { return ToStatus(cudaSetDevice(index), "select the GPU"); }

  int index = 0;
  std::string name;
  int multiprocessors = 0;
  DeviceOptions options;
  bool hopper = false;  // Whether the Hopper kernels are used.

  // One stream orders all work, so a page is never reused under a write or a read in flight.
  Stream stream;
  Queue queue{};

  // Room for this many channels, in rows of at least kMinScratchDim.
  static constexpr size_t kMinScratchDim = 64;
  size_t scratch_channels = 0;
  DeviceMemory scratch_memory;
  Scratch scratch{};
  DeviceMemory staged_queries;
  DeviceMemory cascade_memory;
  std::unique_ptr<Mirror> mirror;
};

}  // namespace shardattn::cuda
