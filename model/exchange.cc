#include "model/exchange.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/escaping.h"
#include "model/validate.h"
#include "model/validate_tensors.h"

namespace shardattn {
namespace {

Status CheckPositions(const char* field, const std::vector<Positions>& all) {
  size_t count = all.size();
  for (const auto& [sequence, ranges] : all) {
    if (!sequence.empty()) RETURN_IF_ERROR(ValidateName("sequence", sequence));
    for (const PositionRange range : ranges) {
      if (range.begin < 0 || range.end < range.begin || range.end > kMaxPosition)
        return Invalid(field, " has ", Describe({range}), ", which is not a range within [0, ", kMaxPosition,
                       ")");
    }
    count += ranges.size();
  }
  return CheckBetween(absl::StrCat("the number of sequences and ranges in ", field),
                      static_cast<int64_t>(count), 0, kMaxEntries);
}

}  // namespace

std::string Describe(const MergeKey& key) {
  return absl::StrCat("merge \"", absl::Utf8SafeCHexEscape(key.id), "\" step ", key.step, " layer ",
                      key.layer);
}

Status Validate(const Contribution& contribution) {
  const PartLabel& label = contribution.label;
  const TensorShape& shape = contribution.state.o.shape;
  RETURN_IF_ERROR(ValidateName("key.id", contribution.key.id));
  RETURN_IF_ERROR(ValidateMerge(label.parts.size(), shape, DType::kFloat32));
  for (const std::string& part : label.parts) RETURN_IF_ERROR(ValidateName("a name in parts", part));
  const std::set<absl::string_view> names(std::from_range, label.parts);
  if (names.size() < label.parts.size()) return Invalid("parts has a name more than once");
  if (!names.contains(label.part))
    return Invalid("part is ", Quoted(label.part), ", which is not among parts");
  RETURN_IF_ERROR(ValidateName("row_order", label.row_order));
  RETURN_IF_ERROR(CheckBetween("consumers", label.consumers, 1, kMaxHeads));
  return CheckPositions("covers", label.covers);
}

Status Validate(const CollectRequest& request) {
  RETURN_IF_ERROR(ValidateName("key.id", request.key.id));
  if (!request.row_order.empty()) RETURN_IF_ERROR(ValidateName("row_order", request.row_order));
  if (request.out_dtype) RETURN_IF_ERROR(ValidateMerge(1, {DType::kFloat32, 0, 1, 1}, *request.out_dtype));
  if (std::ranges::any_of(request.sinks, [](float sink) { return !(sink < INFINITY); }))
    return Invalid("sinks has a NaN or +inf");
  return CheckPositions("expected", request.expected);
}

}  // namespace shardattn
