#include "client/load/progress.h"

#include <unistd.h>

#include "absl/strings/str_format.h"
#include "client/load/summary.h"
#include "client/load/text.h"

namespace shardattn::load {
namespace {

constexpr char kEraseLine[] = "\r\033[K";

// A line that wrapped could not be erased.
constexpr char kWrapOff[] = "\033[?7l";
constexpr char kWrapOn[] = "\033[?7h";

}  // namespace

Progress::Progress(const Plan& plan, const Load& load)
    : plan_(plan),
      load_(load),
      terminal_(isatty(STDERR_FILENO) == 1),
      gap_(std::chrono::milliseconds(terminal_ ? 500 : 5000)),
      next_(Now() + gap_) {}

Progress::~Progress() {
  if (terminal_ && shown_.seconds > 0) absl::FPrintF(stderr, kEraseLine);
}

void Progress::Show(const Counts& totals, const Histogram& per_token) {
  const Counts recent = totals - std::exchange(shown_, totals);
  next_ = Now() + gap_;
  const std::string line = absl::StrFormat(
      "%s: %.0f%s s, %d%s requests, %s tokens/s, %s calls/s, per token p99 %s, %d failed", Describe(load_),
      totals.seconds, plan_.duration ? absl::StrFormat("/%.0f", Seconds(plan_.warmup + *plan_.duration)) : "",
      totals.requests, plan_.requests ? absl::StrCat("/", *plan_.requests) : "",
      FormatNumber(recent.PerSecond(recent.tokens)), FormatNumber(recent.PerSecond(recent.calls)),
      FormatTime(per_token.Percentile(99)), totals.failed_calls);
  absl::FPrintF(stderr, "%s", terminal_ ? absl::StrCat(kEraseLine, kWrapOff, line, kWrapOn) : line + "\n");
}

}  // namespace shardattn::load
