#include "model/lse.h"

#include <cmath>
#include <numbers>
#include <vector>

#include "base/arena.h"

namespace shardattn {
namespace {

template <class Float>
Float& At(const OutsideLse<Float>& lse, int64_t token, int64_t head) {
  return lse.values[lse.format.layout == LseLayout::kTokensHeads ? token * lse.o.heads + head
                                                                 : head * lse.o.tokens + token];
}

double LogOfBase(LseBase base) { return base == LseBase::kE ? 1 : std::numbers::ln2; }

}  // namespace

Tensor ImportLse(const OutsideLse<const float>& from, int64_t first_token, int64_t tokens) {
  std::vector<float> values;
  values.reserve(tokens * from.o.heads);
  for (int64_t token = first_token; token < first_token + tokens; ++token) {
    for (int64_t head = 0; head < from.o.heads; ++head) {
      const float value = At(from, token, head);
      values.push_back(std::isinf(value) ? -INFINITY
                                         : static_cast<float>(value * LogOfBase(from.format.base)));
    }
  }
  return {{DType::kFloat32, tokens, from.o.heads, 1}, ToCord(std::move(values))};
}

void ExportLse(std::span<const float> lse, const OutsideLse<float>& to, int64_t first_token) {
  const double factor = 1 / LogOfBase(to.format.base);
  auto next = lse.begin();
  for (int64_t token = first_token; next != lse.end(); ++token) {
    for (int64_t head = 0; head < to.o.heads; ++head)
      At(to, token, head) = static_cast<float>(*next++ * factor);
  }
}

}  // namespace shardattn
