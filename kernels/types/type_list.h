#pragma once

#include <type_traits>

#include "kernels/types/dtype.h"

namespace shardattn {

// The types that some code is compiled for.
template <DType kFirst, DType... kRest>
struct Types {
  static SHARDATTN_HOST_DEVICE constexpr bool Has(DType dtype) {
    return ((dtype == kFirst) || ... || (dtype == kRest));
  }

  // Returns `dtype`, which is one of them, as a constant if there is only one.
  static SHARDATTN_HOST_DEVICE DType Known(DType dtype) { return kOne ? kFirst : dtype; }

  // Calls visit(std::integral_constant), where `dtype` is one of them.
  template <class Visit>
  static SHARDATTN_HOST_DEVICE void Choose([[maybe_unused]] DType dtype, Visit visit) {
    if constexpr (sizeof...(kRest) > 0) {
      if (dtype != kFirst) return Types<kRest...>::Choose(dtype, visit);
    }
    visit(std::integral_constant<DType, kFirst>());
  }

  static constexpr bool kOne = sizeof...(kRest) == 0;
  static constexpr DType kWidest = kFirst;  // They are listed by falling size.
};

}  // namespace shardattn
