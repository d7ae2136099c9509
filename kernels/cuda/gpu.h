// What all the pools of one GPU share.
#pragma once

#include <string>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/runtime.h"

namespace shardattn::cuda {

struct Gpu {
  // The current device belongs to the calling thread, so every entry point starts with this.
  Status Select() const { return ToStatus(cudaSetDevice(index), "select the GPU"); }

  int index = 0;
  std::string name;
  int multiprocessors = 0;
  int forced_workers = 0;  // See DeviceOptions::workers.
  int max_workers = 0;     // The scratch has room for two parts from each.

  // One stream orders all work, so a page is never reused under a write or a read in flight.
  Stream stream;
  Queue queue{};

  DeviceMemory scratch_memory;
  Scratch scratch{};
  DeviceMemory staged_queries;
};

}  // namespace shardattn::cuda
