// The attention workloads that the benchmarks share, and their random data.
#pragma once

#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/reference/host_tensor.h"
#include "kernels/reference/reference.h"
#include "kernels/types/limits.h"

namespace shardattn::bench {

inline constexpr DType kDType = DType::kBFloat16;
inline constexpr int kDim = 128;

// Of a long run of queries, the last ones are verified: the reference would take minutes over them all.
inline constexpr int kVerifiedQueries = 4;

// Tensors are cut from one random source at scattered offsets, which saves drawing gigabytes.
class Source {
 public:
  TensorView Take(int tokens, int heads, int dim = kDim, DType dtype = kDType) {
    HostTensor& rows = rows_[dtype];
    if (rows.size() == 0) rows = HostTensor::Random({dtype, 1'200'000, 1, kDim}, 1);
    const TensorShape shape{dtype, tokens, heads, dim};
    next_ = (next_ + 7'654'321) % (rows.shape().tokens - CeilDiv<int64_t>(shape.rows() * dim, kDim));
    return {shape, rows.tokens(next_, 0).data};
  }

  // These start between the rows of Take()'s, so that no query is a copy of a key.
  TensorView TakeQueries(int tokens, int heads, int dim, DType dtype) {
    const TensorView view = Take(tokens, heads, dim, dtype);
    return {view.shape, static_cast<const std::byte*>(view.data) + 16};
  }

 private:
  std::map<DType, HostTensor> rows_;
  int64_t next_ = 0;
};

// Each sequence's queries are its last positions.
struct Workload {
  std::vector<reference::Problem> Draw(Source& source) const {
    std::vector<reference::Problem> problems;
    for (const auto& [count, length] : sequences) {
      for (int i = 0; i < count; ++i) {
        problems.push_back(
            {.q = source.TakeQueries(queries, heads, head_dim, float8_queries ? DType::kFloat8 : kDType),
             .position = length - queries,
             .k = source.Take(length, kv_heads, latent() ? head_dim - value_dim : head_dim),
             .v = source.Take(length, kv_heads, value_dim),
             .scale = static_cast<float>(1 / std::sqrt(head_dim)),
             .latent = latent(),
             .window = window,
             .softcap = softcap});
        for (int head = 0; alibi && head < heads; ++head)
          problems.back().slopes.push_back(std::exp2(-8.0F * (head + 1) / heads));
        if (sinks) problems.back().sinks.assign(heads, 2);
      }
    }
    if (shared_tokens == 0) return problems;
    // The first problem then has the shared tokens, and no query.
    reference::Problem prefix = problems[0];
    prefix.q.shape.tokens = 0;
    prefix.k = source.Take(shared_tokens, kv_heads, head_dim);
    prefix.v = source.Take(shared_tokens, kv_heads, value_dim);
    for (reference::Problem& problem : problems) {
      problem.position += shared_tokens;
      problem.key_positions = {{shared_tokens, shared_tokens + static_cast<int32_t>(problem.k.shape.tokens)}};
    }
    problems.insert(problems.begin(), prefix);
    return problems;
  }

  bool latent() const { return value_dim == kMaxLatentDim; }

  DType key_format() const { return latent() ? kDType : format; }

  size_t TokenBytes() const {
    return kv_heads *
           (RowBytes(key_format(), latent() ? head_dim - value_dim : head_dim) + RowBytes(format, value_dim));
  }

  // The roofline on an H100: the longer of moving each byte once, and of the two products.
  double FloorUs() const {
    constexpr double kBytesPerUs = 3.21e6;      // The best read rate seen.
    constexpr double kOperationsPerUs = 793e6;  // That of a large bfloat16 matrix product.
    double bytes = static_cast<double>(shared_tokens * TokenBytes());
    double pairs = 0;
    for (const auto& [count, length] : sequences) {
      const int reach = window > 0 ? window : kMaxPosition;
      bytes += static_cast<double>(count * (std::min(length, reach + queries - 1) * TokenBytes())) +
               1.0 * count * queries * heads * ((float8_queries ? 1 : 2) * head_dim + 2 * value_dim);
      for (int query = 0; query < queries; ++query)
        pairs += 1.0 * count * std::min(shared_tokens + length - query, reach);
    }
    const double operations = 2 * pairs * heads * (head_dim + value_dim);
    return std::max(bytes / kBytesPerUs, operations / (float8_queries ? 2 : 1) / kOperationsPerUs);
  }

  // As JSON, for the peers.
  std::string Shape() const {
    const char* kv_format = IsHalf(format) ? "bf16" : (IsBlocks(format) ? Name(format) : "fp8");
    const auto whole = [&](std::string* out, std::pair<int, int> some) {
      absl::StrAppend(out, some.first, ", ", shared_tokens + some.second);
    };
    const auto truth = [](bool value) { return value ? "true" : "false"; };
    return absl::StrFormat(
        R"({"sequences": [[%s]], "queries": %d, "heads": %d, "kv_heads": %d, "head_dim": %d, "value_dim": %d, )"
        R"("latent": %s, "kv_format": "%s", "fp8_q": %s, "window": %d, "softcap": %g, "alibi": %s, )"
        R"("sinks": %s, "prefix": %d})",
        absl::StrJoin(sequences, "], [", whole), queries, heads, kv_heads, head_dim, value_dim,
        truth(latent()), kv_format, truth(float8_queries), window, softcap, truth(alibi), truth(sinks),
        shared_tokens);
  }

  std::string name;
  std::vector<std::pair<int, int>> sequences;  // How many, of what length.
  int queries = 1;
  int heads = 32;
  int kv_heads = 8;
  int head_dim = kDim;
  int value_dim = head_dim;
  DType format = kDType;
  bool float8_queries = false;  // Then keys and values have one scale each.
  int window = 0;
  double softcap = 0;
  bool alibi = false;
  bool sinks = false;
  int shared_tokens = 0;  // Before their own, the sequences all have this many in the same pages.
  bool deterministic = false;
};

}  // namespace shardattn::bench
