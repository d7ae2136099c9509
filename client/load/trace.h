// The tensors that a load run sends.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "client/load/safetensors.h"

namespace shardattn::load {

struct ModelShape {
  int32_t layers = 0;
  int32_t heads = 0;
  int32_t kv_heads = 0;
  int32_t head_dim = 0;
  int32_t value_dim = 0;
  DType dtype = DType::kBFloat16;
};

struct Qkv {
  TensorView q;
  TensorView k;
  TensorView v;
};

// Q, K and V for every token of every layer, in the cache's type.
class Trace {
 public:
  // No two layers or sequences get the same tokens at the same positions.
  static Trace Random(const ModelShape& shape, int32_t tokens, int32_t sequences);

  // A safetensors file with layers.N.q, layers.N.k and layers.N.v from N = 0 on, and perhaps a "scale" in its
  // metadata. Every sequence is a prefix of it. The tensors are rounded to `dtype`, which defaults to their
  // own 16-bit type, or bfloat16.
  static StatusOr<Trace> Replay(const std::string& path, std::optional<DType> dtype);

  const ModelShape& shape() const { return shape_; }
  int32_t tokens() const { return tokens_; }
  float scale() const { return scale_; }

  Qkv Tokens(int32_t layer, int32_t sequence, int32_t first, int32_t count) const;

 private:
  struct Layer {
    HostTensor q;
    HostTensor k;
    HostTensor v;
  };

  Status Load(Safetensors& file, std::optional<DType> dtype);

  ModelShape shape_;
  int32_t tokens_ = 0;
  float scale_ = 0;
  std::vector<Layer> layers_;
  bool shifted_ = false;  // Whether all layers and sequences are windows into layers_[0].
};

}  // namespace shardattn::load
