#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace shardattn {

// By nearest rank. `values` is not empty, and `percent` is above 0.
inline double Percentile(std::vector<double> values, double percent) {
  const auto rank =
      values.begin() + std::lround(std::ceil(static_cast<double>(values.size()) * percent / 100)) - 1;
  std::ranges::nth_element(values, rank);
  return *rank;
}

}  // namespace shardattn
