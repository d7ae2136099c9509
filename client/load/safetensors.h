#pragma once

#include <map>
#include <string>

#include "base/status.h"
#include "kernels/reference/host_tensor.h"

namespace shardattn::load {

// The three-dimensional floating-point tensors of a safetensors file, and its metadata.
struct Safetensors {
  // Reads the tensors whose names start with `prefix`. Errors name the file.
  static StatusOr<Safetensors> Read(const std::string& path, const std::string& prefix);

  std::map<std::string, HostTensor> tensors;
  std::map<std::string, std::string> metadata;
};

}  // namespace shardattn::load
