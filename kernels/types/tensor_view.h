// Tensors in memory that somebody else owns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/types/dtype.h"

namespace shardattn {

// The type and shape of a contiguous [tokens, heads, dim] tensor.
struct TensorShape {
  int64_t rows() const { return tokens * heads; }
  size_t token_bytes() const { return heads * RowBytes(dtype, dim); }
  size_t bytes() const { return tokens * token_bytes(); }
  bool operator==(const TensorShape&) const = default;

  DType dtype = DType::kFloat32;
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t dim = 0;
};

struct TensorView {
  TensorShape shape;
  const void* data = nullptr;
};

struct MutableTensorView {
  TensorShape shape;
  void* data = nullptr;
};

inline TensorView SliceTokens(TensorView view, int64_t first, int64_t count) {
  view.shape.tokens = count;
  return {view.shape, static_cast<const std::byte*>(view.data) + first * view.shape.token_bytes()};
}

}  // namespace shardattn
