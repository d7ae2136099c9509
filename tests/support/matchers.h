#pragma once

#include <ostream>
#include <string>

#include "base/status.h"
#include "gmock/gmock.h"
#include "model/missing.h"

namespace shardattn {

inline void PrintTo(const PositionRange& range, std::ostream* out) { *out << Describe({range}); }

inline void PrintTo(const Span& span, std::ostream* out) {
  *out << Describe({span.range}) << " at " << span.epoch << " after " << span.previous_epoch;
}

inline void PrintTo(const MissingTokens& missing, std::ostream* out) {
  *out << missing.sequence << " layer " << missing.layer << " " << Describe(missing.positions);
}

namespace testing {

// For a Status with `code` whose message contains `text`.
MATCHER_P2(Fails, code, text,
           absl::StrCat("fails with ", absl::StatusCodeToString(code), " and says ", text)) {
  return arg.code() == code && std::string(arg.message()).contains(text);
}

}  // namespace testing
}  // namespace shardattn

#define ASSERT_OK(status) ASSERT_EQ((status), ::absl::OkStatus())
#define EXPECT_OK(status) EXPECT_EQ((status), ::absl::OkStatus())
