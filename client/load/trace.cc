#include "client/load/trace.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "client/load/safetensors.h"
#include "model/cache_spec.h"

namespace shardattn::load {
namespace {

float DefaultScale(const ModelShape& shape) { return static_cast<float>(1 / std::sqrt(shape.head_dim)); }

// Removes a tensor from `file`, and returns it rounded to the type of `shape`.
StatusOr<HostTensor> Take(Safetensors& file, const std::string& name, const TensorShape& shape) {
  const auto node = file.tensors.extract(name);
  if (node.empty()) return Invalid("it has no tensor ", name);
  const HostTensor& stored = node.mapped();
  const auto [dtype, tokens, heads, dim] = stored.shape();
  if (TensorShape{shape.dtype, tokens, heads, dim} != shape) {
    return Invalid(name, " is [", tokens, ", ", heads, ", ", dim, "], but layer 0 calls for [", shape.tokens,
                   ", ", shape.heads, ", ", shape.dim, "]; tensors are [tokens, heads, dim]");
  }
  HostTensor rounded(shape);
  for (int64_t i = 0; i < rounded.size(); ++i) {
    if (!std::isfinite(stored.Get(i)))
      return Invalid(name, " has a value that is not finite, at token ", i / (heads * dim));
    rounded.Set(i, stored.Get(i));
  }
  return rounded;
}

}  // namespace

Trace Trace::Random(const ModelShape& shape, int32_t tokens, int32_t sequences) {
  const int64_t all = tokens + int64_t{sequences} * shape.layers;
  Trace trace;
  trace.shape_ = shape;
  trace.tokens_ = tokens;
  trace.scale_ = DefaultScale(shape);
  trace.shifted_ = true;
  trace.layers_.push_back(
      {HostTensor::Random({shape.dtype, all, shape.heads, shape.head_dim}, 1, /*deviation=*/2),
       HostTensor::Random({shape.dtype, all, shape.kv_heads, shape.head_dim}, 2),
       HostTensor::Random({shape.dtype, all, shape.kv_heads, shape.value_dim}, 3)});
  return trace;
}

StatusOr<Trace> Trace::Replay(const std::string& path, std::optional<DType> dtype) {
  ASSIGN_OR_RETURN(Safetensors file, Safetensors::Read(path, "layers."));
  Trace trace;
  const Status status = trace.Load(file, dtype);
  if (!status.ok()) return Invalid(path, ": ", status.message());
  return trace;
}

Status Trace::Load(Safetensors& file, std::optional<DType> dtype) {
  for (const char* name : {"layers.0.q", "layers.0.v"}) {
    if (!file.tensors.contains(name))
      return Invalid("it has no tensor ", name, "; tools/capture.py writes a file that does");
  }
  TensorShape q = file.tensors["layers.0.q"].shape();
  TensorShape v = file.tensors["layers.0.v"].shape();
  q.dtype = dtype.value_or(IsHalf(q.dtype) ? q.dtype : DType::kBFloat16);
  v = {q.dtype, q.tokens, v.heads, v.dim};
  const TensorShape k{q.dtype, q.tokens, v.heads, q.dim};
  while (!file.tensors.empty()) {
    const std::string prefix = absl::StrCat("layers.", layers_.size(), ".");
    Layer& layer = layers_.emplace_back();
    ASSIGN_OR_RETURN(layer.q, Take(file, prefix + "q", q));
    ASSIGN_OR_RETURN(layer.k, Take(file, prefix + "k", k));
    ASSIGN_OR_RETURN(layer.v, Take(file, prefix + "v", v));
    // Whatever else was saved of the layer, such as its output, is of no use here.
    std::erase_if(file.tensors, [&](const auto& tensor) { return tensor.first.starts_with(prefix); });
  }

  const auto narrow = [](int64_t extent) { return static_cast<int32_t>(extent); };
  shape_ = {
      narrow(std::ssize(layers_)), narrow(q.heads), narrow(v.heads), narrow(q.dim), narrow(v.dim), q.dtype};
  tokens_ = narrow(q.tokens);
  scale_ = DefaultScale(shape_);
  if (file.metadata.contains("scale") && !absl::SimpleAtof(file.metadata["scale"], &scale_)) {
    return Invalid("its scale ", Quoted(file.metadata["scale"]), " is not a number");
  }
  return absl::OkStatus();
}

Qkv Trace::Tokens(int32_t layer, int32_t sequence, int32_t first, int32_t count) const {
  const Layer& from = layers_[shifted_ ? 0 : layer];
  const int64_t start = first + (shifted_ ? int64_t{sequence} * shape_.layers + layer : 0);
  return {from.q.tokens(start, count), from.k.tokens(start, count), from.v.tokens(start, count)};
}

}  // namespace shardattn::load
