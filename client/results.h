// From the caller's memory to a request, and from a reply back.
#pragma once

#include "model/lse.h"
#include "proto/wire/frame.h"
#include "proto/wire/gpu_access.h"

namespace shardattn::client {

// The tensor refers to the caller's memory.
StatusOr<Tensor> BorrowTensor(const char* field, const TensorView& view);

// Where the caller wants a result.
struct Destination {
  // Whether the caller's `out` can take a result of `shape`.
  Status Check(const TensorShape& shape) const;

  // Copies the frames of a reply into place. Together they must hold exactly these tokens.
  Status Fill(std::span<const wire::Frame> reply, int64_t first_token, int64_t tokens) const;

  MutableTensorView out;
  float* lse;  // In host memory.
  LseFormat lse_format;
  wire::GpuAccess* gpu = nullptr;  // If `out` is on a GPU.
};

}  // namespace shardattn::client
