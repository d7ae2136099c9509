#include "model/cache_spec.h"

#include "absl/strings/escaping.h"

namespace shardattn {

Status CheckSame(const CacheSpec& existing, const CacheSpec& given, StatusCode code) {
  if (existing == given) return absl::OkStatus();
  const auto differs = [&](const char* field, const auto& has, const auto& wanted) {
    return Error(code, "cache ", Quoted(existing.name), " has ", field, " ", has, ", not ", wanted);
  };
  if (existing.layers != given.layers) return differs("layers", existing.layers, given.layers);
  if (existing.kv_heads != given.kv_heads) return differs("kv_heads", existing.kv_heads, given.kv_heads);
  if (existing.head_dim != given.head_dim) return differs("head_dim", existing.head_dim, given.head_dim);
  if (existing.value_dim != given.value_dim) return differs("value_dim", existing.value_dim, given.value_dim);
  if (existing.dtype != given.dtype) return differs("dtype", Name(existing.dtype), Name(given.dtype));
  return differs("max_tokens", existing.max_tokens, given.max_tokens);
}

std::string Quoted(const std::string& name) {
  constexpr size_t kEndBytes = 32;
  if (name.size() <= 2 * kEndBytes) return absl::StrCat("\"", absl::Utf8SafeCHexEscape(name), "\"");
  // The cuts may fall within characters, so all that is not ASCII is escaped.
  return absl::StrCat("\"", absl::CHexEscape(name.substr(0, kEndBytes)), "...",
                      absl::CHexEscape(name.substr(name.size() - kEndBytes)), "\"");
}

Status About(const std::string& sequence, const Status& status) {
  return status.ok() ? status : Error(status.code(), "sequence ", Quoted(sequence), ": ", status.message());
}

Status NoSuchCache(const std::string& name) {
  return Error(StatusCode::kNotFound, "there is no cache ", Quoted(name), "; create it first");
}

Status WasReleased(const std::string& sequence) {
  return Error(StatusCode::kNotFound, "sequence ", Quoted(sequence),
               " was released; an id is never used again");
}

}  // namespace shardattn
