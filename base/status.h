// Short ways to make and pass on an absl::Status.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace shardattn {

using absl::Status;
using absl::StatusCode;
using absl::StatusOr;

template <class... Parts>
Status Error(StatusCode code, const Parts&... parts) {
  return {code, absl::StrCat(parts...)};
}

template <class... Parts>
Status Invalid(const Parts&... parts) {
  return Error(StatusCode::kInvalidArgument, parts...);
}

}  // namespace shardattn

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are keywords and declarations.
#define SHARDATTN_PASTE_TOKENS(a, b) a##b
#define SHARDATTN_PASTE(a, b) SHARDATTN_PASTE_TOKENS(a, b)

#define SHARDATTN_LEAVE_IF_ERROR(leave, expression)                             \
  do {                                                                          \
    if (::absl::Status failure_ = (expression); !failure_.ok()) leave failure_; \
  } while (false)

#define SHARDATTN_ASSIGN_OR_LEAVE(leave, result, target, expression) \
  auto result = (expression);                                        \
  if (!result.ok()) leave std::move(result).status();                \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define RETURN_IF_ERROR(expression) SHARDATTN_LEAVE_IF_ERROR(return, expression)
#define CO_RETURN_IF_ERROR(expression) SHARDATTN_LEAVE_IF_ERROR(co_return, expression)
#define ASSIGN_OR_RETURN(target, expression) \
  SHARDATTN_ASSIGN_OR_LEAVE(return, SHARDATTN_PASTE(result_, __COUNTER__), target, expression)
#define CO_ASSIGN_OR_RETURN(target, expression) \
  SHARDATTN_ASSIGN_OR_LEAVE(co_return, SHARDATTN_PASTE(result_, __COUNTER__), target, expression)
