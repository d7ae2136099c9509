// The attention workloads that the benchmarks share, and their random data.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "kernels/reference/host_tensor.h"
#include "kernels/reference/reference.h"

namespace shardattn::bench {

inline constexpr DType kDType = DType::kBFloat16;
inline constexpr int kDim = 128;

// Of a long run of queries, the last ones are verified: the reference would take minutes over them all.
inline constexpr int kVerifiedQueries = 4;

// Tensors are cut from one random source at scattered offsets, which saves drawing gigabytes.
class Source {
 public:
  TensorView Take(int tokens, int heads) {
    const TensorShape shape{kDType, tokens, heads, kDim};
    next_ = (next_ + 7'654'321) % (rows_.shape().tokens - shape.rows());
    return {shape, rows_.tokens(next_, 0).data};
  }

 private:
  const HostTensor rows_ = HostTensor::Random({kDType, 1'200'000, 1, kDim}, 1);
  int64_t next_ = 0;
};

// Each sequence's queries are its last positions.
struct Workload {
  std::vector<reference::Problem> Draw(Source& source) const {
    std::vector<reference::Problem> problems;
    for (const auto& [count, length] : sequences) {
      for (int i = 0; i < count; ++i) {
        problems.push_back({.q = source.Take(queries, heads),
                            .position = length - queries,
                            .k = source.Take(length, kv_heads),
                            .v = source.Take(length, kv_heads),
                            .scale = static_cast<float>(1 / std::sqrt(kDim))});
      }
    }
    return problems;
  }

  std::string name;
  std::vector<std::pair<int, int>> sequences;  // How many, of what length.
  int queries = 1;
  int heads = 32;
  int kv_heads = 8;
};

}  // namespace shardattn::bench
