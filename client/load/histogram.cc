#include "client/load/histogram.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

namespace shardattn::load {

void Histogram::Add(Duration latency, int64_t times) {
  const uint64_t nanoseconds = std::max<int64_t>(0, latency / std::chrono::nanoseconds(1));
  const int dropped_bits = std::max(0, static_cast<int>(std::bit_width(nanoseconds)) - kStepBits - 1);
  buckets_[(dropped_bits << kStepBits) + (nanoseconds >> dropped_bits)].fetch_add(times,
                                                                                  std::memory_order_relaxed);
  total_seconds_.fetch_add(Seconds(latency) * static_cast<double>(times), std::memory_order_relaxed);
}

int64_t Histogram::count() const { return std::ranges::fold_left(buckets_, int64_t{0}, std::plus()); }

double Histogram::Percentile(double percent) const {
  // The margin keeps 99.9% of 1000 from rounding up to rank 1000.
  auto rank =
      std::max<int64_t>(1, std::llround(std::ceil(static_cast<double>(count()) * percent / 100 - 1e-6)));
  for (int bucket = 0; bucket < std::ssize(buckets_); ++bucket) {
    rank -= buckets_[bucket];
    if (rank > 0) continue;
    const int dropped_bits = std::max(0, (bucket >> kStepBits) - 1);
    const double middle = std::ldexp(bucket - (dropped_bits << kStepBits) + 0.5, dropped_bits) - 0.5;
    return middle * 1e-9;
  }
  return NAN;
}

double Histogram::Mean() const { return total_seconds_ / static_cast<double>(count()); }

}  // namespace shardattn::load
