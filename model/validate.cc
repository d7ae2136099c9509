#include "model/validate.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"

namespace shardattn {
namespace {

Status CheckBetween(absl::string_view field, int64_t value, int64_t low, int64_t high) {
  if (low <= value && value <= high) return absl::OkStatus();
  return Invalid(field, " is ", value, "; it must be from ", low, " to ", high);
}

Status CheckHeadSize(const char* field, int32_t dim) {
  if (dim > 0 && dim <= kMaxHeadDim && dim % 8 == 0) return absl::OkStatus();
  return Invalid(field, " is ", dim, "; it must be a multiple of 8 up to ", kMaxHeadDim);
}

Status CheckRange(const char* field, int64_t begin, int64_t end) {
  if (0 <= begin && begin <= end && end <= kMaxPosition) return absl::OkStatus();
  return Invalid(field, " [", begin, ", ", end, "), which is not a range within [0, ", kMaxPosition, ")");
}

Status CheckEpochs(Epoch epoch, Epoch previous_epoch) {
  if (previous_epoch <= epoch) return absl::OkStatus();
  return Invalid("previous_epoch ", previous_epoch, " is above epoch ", epoch,
                 "; epochs never fall along a sequence");
}

Status InEntry(size_t index, const Status& status) {
  return status.ok() ? status : Invalid("entries[", index, "]: ", status.message());
}

// Checks the tensors of one call against its cache.
class TensorCheck {
 public:
  TensorCheck(const CacheSpec& cache, bool float32_allowed)
      : cache_(cache), float32_allowed_(float32_allowed) {}

  Status All(const LayerWork& work, int64_t queries, int64_t written) const {
    RETURN_IF_ERROR(ValidateLayer(work.layer, cache_));
    if (work.k.has_value() != work.v.has_value()) return Invalid("k and v must be given together");
    if (!work.q && !work.k) return Invalid("the call has neither q nor k and v");
    if (work.scale && !std::isfinite(*work.scale))
      return Invalid("scale is ", *work.scale, "; it must be finite");
    if (work.q) RETURN_IF_ERROR(Queries(work.q->shape, queries));
    if (work.k) RETURN_IF_ERROR(Stored("k", work.k->shape, written, "head_dim", cache_.head_dim));
    if (work.v) RETURN_IF_ERROR(Stored("v", work.v->shape, written, "value_dim", cache_.value_dim));
    return absl::OkStatus();
  }

 private:
  template <class... Parts>
  Status Mismatch(const Parts&... parts) const {
    return Invalid(parts..., " of cache ", Quoted(cache_.name), "; tensors are [tokens, heads, dim]");
  }

  Status Queries(const TensorShape& shape, int64_t tokens) const {
    if (shape.heads % cache_.kv_heads != 0) {
      return Mismatch("q has ", shape.heads, " heads, not a multiple of the ", cache_.kv_heads, " KV heads");
    }
    RETURN_IF_ERROR(CheckBetween("the head count of q", shape.heads, 1, kMaxHeads));
    return Common("q", shape, tokens, "head_dim", cache_.head_dim);
  }

  Status Stored(const char* field, const TensorShape& shape, int64_t tokens, const char* dim_field,
                int32_t dim) const {
    if (shape.heads != cache_.kv_heads)
      return Mismatch(field, " has ", shape.heads, " heads, not the ", cache_.kv_heads, " KV heads");
    return Common(field, shape, tokens, dim_field, dim);
  }

  Status Common(const char* field, const TensorShape& shape, int64_t tokens, const char* dim_field,
                int32_t dim) const {
    if (shape.dim != dim) return Mismatch(field, " has dim ", shape.dim, ", not the ", dim_field, " ", dim);
    if (shape.tokens != tokens)
      return Invalid(field, " has ", shape.tokens, " tokens, but the entries have ", tokens);
    if (shape.dtype == cache_.dtype || (float32_allowed_ && shape.dtype == DType::kFloat32))
      return absl::OkStatus();
    return Invalid(field, " has dtype ", Name(shape.dtype), "; cache ", Quoted(cache_.name), " takes ",
                   Name(cache_.dtype), float32_allowed_ ? " or float32" : "");
  }

  const CacheSpec& cache_;
  const bool float32_allowed_;
};

// Two writes to one sequence would have no order.
class Writers {
 public:
  Status Add(const std::string& sequence) {
    if (sequences_.insert(sequence).second) return absl::OkStatus();
    return Invalid("sequence ", Quoted(sequence), " is written twice in one call");
  }

 private:
  absl::flat_hash_set<absl::string_view> sequences_;
};

Status CheckEntry(const Entry& entry, const AttendRequest& request) {
  RETURN_IF_ERROR(ValidateName("sequence", entry.sequence));
  RETURN_IF_ERROR(CheckBetween("length", entry.length, 0, kMaxPosition));
  RETURN_IF_ERROR(
      CheckRange("position and tokens give", entry.position, int64_t{entry.position} + entry.tokens));
  if (!request.k) return absl::OkStatus();
  const int32_t end = entry.range().end;
  if (request.q ? entry.length != end : entry.length < end) {
    return Invalid("length is ", entry.length, ", but the call stores positions ", Describe({entry.range()}),
                   "; the length counts the new tokens");
  }
  return CheckEpochs(entry.epoch, entry.previous_epoch);
}

Status CheckEntry(const ShardEntry& entry) {
  RETURN_IF_ERROR(ValidateName("sequence", entry.sequence));
  RETURN_IF_ERROR(CheckRange("queries is", entry.queries.begin, entry.queries.end));
  const auto check_next = [](const char* field, PositionRange range, int32_t& end) {
    RETURN_IF_ERROR(CheckRange(field, range.begin, range.end));
    if (range.empty() || range.begin < std::exchange(end, range.end)) {
      return Invalid(field, " ", Describe({range}),
                     ", which is empty or does not follow the range before it");
    }
    return absl::OkStatus();
  };
  int32_t end = 0;
  for (const PositionRange range : entry.keys) RETURN_IF_ERROR(check_next("keys has", range, end));
  end = 0;
  for (const Span& write : entry.writes) {
    RETURN_IF_ERROR(check_next("writes has", write.range, end));
    RETURN_IF_ERROR(CheckEpochs(write.epoch, write.previous_epoch));
    if (write.epoch != entry.writes[0].epoch) return Invalid("writes has more than one epoch");
  }
  return absl::OkStatus();
}

Status CheckOutType(DType dtype) {
  if (dtype != DType::kScaledInt16) return absl::OkStatus();
  return Invalid("out_dtype is ", Name(dtype), "; it must be float32, bfloat16 or float16");
}

}  // namespace

Status ValidateName(const char* field, const std::string& name) {
  if (!name.empty() && name.size() <= kMaxNameBytes) return absl::OkStatus();
  return Invalid(field, " has ", name.size(), " bytes; it must have from 1 to ", kMaxNameBytes);
}

Status ValidateSequences(std::span<const std::string> sequences) {
  RETURN_IF_ERROR(CheckBetween("the number of sequences", std::ssize(sequences), 0, kMaxEntries));
  for (const std::string& sequence : sequences) RETURN_IF_ERROR(ValidateName("sequence", sequence));
  return absl::OkStatus();
}

Status ValidateLayer(int32_t layer, const CacheSpec& cache) {
  return CheckBetween("layer", layer, 0, cache.layers - 1);
}

Status ValidateShape(const char* field, const TensorShape& shape) {
  constexpr int64_t kMaxExtent = INT32_MAX;
  constexpr double kMaxElements = 0x1p48;
  const auto [dtype, tokens, heads, dim] = shape;
  if (tokens >= 0 && heads > 0 && dim > 0 && std::max({tokens, heads, dim}) <= kMaxExtent &&
      static_cast<double>((tokens + 1) * heads) * static_cast<double>(dim) <= kMaxElements) {
    return absl::OkStatus();
  }
  return Invalid(field, " has the impossible shape [", tokens, ", ", heads, ", ", dim,
                 "]; tensors are [tokens, heads, dim]");
}

StatusOr<CacheSpec> Complete(CacheSpec cache) {
  if (cache.value_dim == 0) cache.value_dim = cache.head_dim;
  RETURN_IF_ERROR(ValidateName("name", cache.name));
  RETURN_IF_ERROR(CheckBetween("layers", cache.layers, 1, kMaxLayers));
  RETURN_IF_ERROR(CheckBetween("kv_heads", cache.kv_heads, 1, kMaxHeads));
  RETURN_IF_ERROR(CheckHeadSize("head_dim", cache.head_dim));
  RETURN_IF_ERROR(CheckHeadSize("value_dim", cache.value_dim));
  RETURN_IF_ERROR(CheckBetween("max_tokens", cache.max_tokens, 1, INT32_MAX));
  if (!IsHalf(cache.dtype))
    return Invalid("dtype is ", Name(cache.dtype), "; a cache is bfloat16 or float16");
  return cache;
}

Status Validate(const AttendRequest& request, const CacheSpec& cache) {
  RETURN_IF_ERROR(CheckBetween("the number of entries", std::ssize(request.entries), 0, kMaxEntries));
  if (request.out_dtype) RETURN_IF_ERROR(CheckOutType(*request.out_dtype));
  Writers writers;
  int64_t tokens = 0;
  for (size_t i = 0; i < request.entries.size(); ++i) {
    const Entry& entry = request.entries[i];
    RETURN_IF_ERROR(InEntry(i, CheckEntry(entry, request)));
    if (request.k && request.entries.size() > 1) RETURN_IF_ERROR(InEntry(i, writers.Add(entry.sequence)));
    tokens += entry.tokens;
  }
  return TensorCheck(cache, /*float32_allowed=*/true).All(request, tokens, tokens);
}

Status Validate(const ShardRequest& request) {
  RETURN_IF_ERROR(CheckBetween("the number of entries", std::ssize(request.entries), 0, kMaxEntries));
  Writers writers;
  int64_t queries = 0;
  int64_t written = 0;
  for (size_t i = 0; i < request.entries.size(); ++i) {
    const ShardEntry& entry = request.entries[i];
    RETURN_IF_ERROR(InEntry(i, CheckEntry(entry)));
    if (!entry.writes.empty() && request.entries.size() > 1)
      RETURN_IF_ERROR(InEntry(i, writers.Add(entry.sequence)));
    queries += entry.queries.size();
    for (const Span& write : entry.writes) written += write.range.size();
  }
  if (queries > 0 && !request.q) return Invalid("the entries have queries, but the call has no q");
  if (written > 0 && !request.k) return Invalid("the entries have writes, but the call has no k");
  return TensorCheck(request.cache, /*float32_allowed=*/false).All(request, queries, written);
}

bool CanStayOnGpu(const AttendRequest& request, const CacheSpec& cache) {
  const auto stored_type = [&](const std::optional<Tensor>& tensor) {
    return !tensor || tensor->shape.dtype == cache.dtype;
  };
  return stored_type(request.q) && stored_type(request.k) && stored_type(request.v) &&
         std::ranges::all_of(request.entries,
                             [](const Entry& entry) { return entry.tokens == 0 || entry.length > 0; });
}

Status ValidateMerge(size_t states, const TensorShape& shape, DType out_dtype) {
  RETURN_IF_ERROR(CheckBetween("the number of states", static_cast<int64_t>(states), 1, kMaxMergeStates));
  if (shape.dtype == DType::kScaledInt16 && shape.dim % 4 != 0) {
    return Invalid("o has dim ", shape.dim, "; for ", Name(shape.dtype), " it must be a multiple of 4");
  }
  return CheckOutType(out_dtype);
}

}  // namespace shardattn
