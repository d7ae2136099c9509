// For set-up that cannot go on after a failure.
#pragma once

#include <stdexcept>
#include <utility>

#include "base/status.h"

namespace shardattn::testing {

inline void Must(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <class T>
T Must(StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

}  // namespace shardattn::testing
