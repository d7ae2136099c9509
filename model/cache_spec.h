#pragma once

#include <cstdint>
#include <string>

#include "base/status.h"
#include "kernels/types/dtype.h"

namespace shardattn {

// A named store of keys and values for one model.
struct CacheSpec {
  bool operator==(const CacheSpec&) const = default;

  std::string name;
  int32_t layers = 0;
  int32_t kv_heads = 0;
  int32_t head_dim = 0;   // Of Q and K.
  int32_t value_dim = 0;  // Of V and O. When creating a cache, 0 means `head_dim`.
  DType dtype = DType::kBFloat16;
  int64_t max_tokens = 0;  // On each shard, in every layer.
};

// OK if the two are equal. Otherwise an error with `code` that names the first field that differs.
Status CheckSame(const CacheSpec& existing, const CacheSpec& given, StatusCode code);

// A caller's name or id, safe to put in a message or a log. A long one loses its middle.
std::string Quoted(const std::string& name);

// The same status, with the id of the sequence that it is about.
Status About(const std::string& sequence, const Status& status);

Status NoSuchCache(const std::string& name);
Status WasReleased(const std::string& sequence);

}  // namespace shardattn
