#include "model/validate_tensors.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "kernels/types/floats.h"
#include "model/validate.h"

namespace shardattn {
namespace {

// Within these, no product of a call's numbers overflows or vanishes.
constexpr float kMinSoftcap = 0x1p-20F;
constexpr float kMaxTerm = 0x1p40F;

template <class... Where>
Status BadScale(float scale, const Where&... where) {
  return Invalid(where..., " is ", scale, "; a float8 scale must be finite and positive, from 2^-64 to 2^64");
}

class WorkCheck {
 public:
  WorkCheck(const LayerWork& work, const CacheSpec& cache, bool float32_allowed)
      : work_(work), cache_(cache), float32_allowed_(float32_allowed) {}

  Status Queries(int64_t tokens) const {
    const TensorShape& shape = work_.q->shape;
    if (shape.heads % cache_.kv_heads != 0) {
      return Mismatch("q has ", shape.heads, " heads, not a multiple of the ", cache_.kv_heads, " KV heads");
    }
    RETURN_IF_ERROR(CheckBetween("the head count of q", shape.heads, 1, kMaxHeads));
    RETURN_IF_ERROR(Common("q", shape, tokens, "head_dim", cache_.head_dim, cache_.dtype));
    RETURN_IF_ERROR(Scales("q", shape, work_.scoring.q_scales, /*quantizes=*/false));
    if (work_.custom_mask) RETURN_IF_ERROR(CustomMask(work_.custom_mask->shape, tokens));
    return Scores(work_.scoring, shape.heads);
  }

  Status Tokens(int64_t tokens) const {
    const TensorShape& k = work_.k->shape;
    if (!work_.v) {
      RETURN_IF_ERROR(Stored("k", k, tokens, "head_dim", cache_.head_dim, cache_.dtype));
      return Scales("k", k, work_.k_scales, cache_.value_dtype() == DType::kScaledFloat8);
    }
    if (cache_.latent && k.dim == cache_.head_dim)
      return Invalid("cache ", Quoted(cache_.name), " is latent, so k has the values too; leave v out");
    RETURN_IF_ERROR(Stored("k", k, tokens, cache_.latent ? "head_dim - value_dim" : "head_dim",
                           cache_.key_dim(), cache_.key_dtype()));
    RETURN_IF_ERROR(Stored("v", work_.v->shape, tokens, "value_dim", cache_.value_dim, cache_.value_dtype()));
    RETURN_IF_ERROR(Scales("k", k, work_.k_scales, cache_.key_dtype() == DType::kScaledFloat8));
    return Scales("v", work_.v->shape, work_.v_scales, cache_.value_dtype() == DType::kScaledFloat8);
  }

 private:
  template <class... Parts>
  Status Mismatch(const Parts&... parts) const {
    return Invalid(parts..., " of cache ", Quoted(cache_.name), "; tensors are [tokens, heads, dim]");
  }

  Status Stored(const char* field, const TensorShape& shape, int64_t tokens, const char* dim_field,
                int32_t dim, DType stored) const {
    if (shape.heads != cache_.kv_heads)
      return Mismatch(field, " has ", shape.heads, " heads, not the ", cache_.kv_heads, " KV heads");
    return Common(field, shape, tokens, dim_field, dim, stored);
  }

  Status Common(const char* field, const TensorShape& shape, int64_t tokens, const char* dim_field,
                int32_t dim, DType stored) const {
    if (shape.dim != dim) return Mismatch(field, " has dim ", shape.dim, ", not the ", dim_field, " ", dim);
    if (shape.tokens != tokens)
      return Invalid(field, " has ", shape.tokens, " tokens, but the entries have ", tokens);
    absl::InlinedVector<DType, 4> taken{cache_.dtype};
    if (float32_allowed_) taken.push_back(DType::kFloat32);
    taken.push_back(DType::kFloat8);
    if (stored != cache_.dtype) taken.push_back(stored);
    if (std::ranges::contains(taken, shape.dtype)) return absl::OkStatus();
    return Invalid(field, " has dtype ", Name(shape.dtype), "; cache ", Quoted(cache_.name), " takes ",
                   absl::StrJoin(taken, " or ", [](std::string* out, DType dtype) { *out += Name(dtype); }));
  }

  // `quantizes` says whether the cache makes fp8 of a floating-point tensor.
  static Status Scales(const char* field, const TensorShape& shape, const std::vector<float>& scales,
                       bool quantizes) {
    if (scales.empty())
      return shape.dtype == DType::kFloat8 ? Invalid(field, " is float8, so ", field, "_scale must be given")
                                           : absl::OkStatus();
    if (shape.dtype != DType::kFloat8 && !(quantizes && IsFloat(shape.dtype)))
      return Invalid(field, "_scale is given, but ", field, " is ", Name(shape.dtype),
                     " and is not turned into fp8");
    if (scales.size() > 1 && std::ssize(scales) != shape.heads)
      return Invalid(field, "_scale has ", scales.size(), " values; give one, or one for each of the ",
                     shape.heads, " heads");
    const auto bad = std::ranges::find_if_not(scales, IsFloat8Scale);
    return bad == scales.end() ? absl::OkStatus()
                               : BadScale(*bad, field, "_scale[", bad - scales.begin(), "]");
  }

  static Status CustomMask(const TensorShape& shape, int64_t tokens) {
    if (shape.dtype == DType::kBits && shape.tokens == tokens && shape.heads == 1) return absl::OkStatus();
    return Invalid("custom_mask is [", shape.tokens, ", ", shape.heads, ", ", shape.dim, "] of ",
                   Name(shape.dtype), "; it must be [", tokens, ", 1, width] of bits");
  }

  static Status PerHead(const char* field, const std::vector<float>& values, int64_t heads, bool may_be_off) {
    if (!values.empty() && std::ssize(values) != heads)
      return Invalid(field, " has ", values.size(), " values, but q has ", heads, " heads");
    for (const float& value : values) {
      const bool allowed = std::abs(value) <= kMaxTerm || (may_be_off && value == -INFINITY);
      if (!allowed)
        return Invalid(field, "[", &value - values.data(), "] is ", value, "; it must be within ±2^40",
                       may_be_off ? ", or -inf" : "");
    }
    return absl::OkStatus();
  }

  Status Scores(const Scoring& scoring, int64_t heads) const {
    if (!scoring.scale && cache_.latent) {
      return Invalid("scale must be given, since cache ", Quoted(cache_.name),
                     " is latent: the model's comes from its head size before the latent is absorbed");
    }
    if (scoring.scale && !std::isfinite(*scoring.scale))
      return Invalid("scale is ", *scoring.scale, "; it must be finite");
    const bool caps = scoring.softcap >= kMinSoftcap && scoring.softcap <= kMaxTerm;
    if (scoring.softcap != 0 && !caps)
      return Invalid("softcap is ", scoring.softcap, "; it must be from 2^-20 to 2^40, or 0 for none");
    RETURN_IF_ERROR(CheckBetween("window", scoring.mask.window, 0, kMaxPosition));
    RETURN_IF_ERROR(CheckBetween("chunk", scoring.mask.chunk, 0, kMaxPosition));
    RETURN_IF_ERROR(PerHead("alibi_slopes", scoring.alibi_slopes, heads, /*may_be_off=*/false));
    return PerHead("sinks", scoring.sinks, heads, /*may_be_off=*/true);
  }

  const LayerWork& work_;
  const CacheSpec& cache_;
  const bool float32_allowed_;
};

Status CheckRowScales(const char* field, const std::optional<Tensor>& tensor) {
  if (!tensor || tensor->shape.dtype != DType::kScaledFloat8) return absl::OkStatus();
  auto next = tensor->bytes.char_begin();
  for (int64_t row = 0; row < tensor->shape.rows(); ++row) {
    absl::Cord::Advance(&next, tensor->shape.dim);
    std::array<char, sizeof(float)> bytes;
    for (char& byte : bytes) byte = *next++;
    const auto scale = std::bit_cast<float>(bytes);
    // NaN is how a stored row that held one reads back.
    if (!IsFloat8Scale(scale) && !std::isnan(scale))
      return BadScale(scale, "the scale of token ", row / tensor->shape.heads, ", head ",
                      row % tensor->shape.heads, " of ", field);
  }
  return absl::OkStatus();
}

}  // namespace

Status CheckBetween(absl::string_view field, int64_t value, int64_t low, int64_t high) {
  if (low <= value && value <= high) return absl::OkStatus();
  return Invalid(field, " is ", value, "; it must be from ", low, " to ", high);
}

Status ValidateWork(const LayerWork& work, const CacheSpec& cache, int64_t queries, int64_t written,
                    bool float32_allowed) {
  RETURN_IF_ERROR(ValidateLayer(work.layer, cache));
  if (work.fetch)
    return work.q || work.k || work.v ? Invalid("a call that fetches has no tensors") : absl::OkStatus();
  if (work.v ? !work.k : work.k && !cache.latent) return Invalid("k and v must be given together");
  if (!work.q && !work.k) return Invalid("the call has neither q nor k and v");
  if (!work.q && work.custom_mask) return Invalid("the call has a custom_mask but no q");
  const WorkCheck check(work, cache, float32_allowed);
  if (work.q) RETURN_IF_ERROR(check.Queries(queries));
  return work.k ? check.Tokens(written) : absl::OkStatus();
}

Status ValidateRowScales(const LayerWork& work) {
  RETURN_IF_ERROR(CheckRowScales("k", work.k));
  return CheckRowScales("v", work.v);
}

}  // namespace shardattn
