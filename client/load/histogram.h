#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "base/executor.h"

namespace shardattn::load {

inline Time Now() { return std::chrono::steady_clock::now(); }
inline double Seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

// Counts latencies in constant memory, to within 0.4%. Thread-safe, without locks.
class Histogram {
 public:
  void Add(Duration latency, int64_t times = 1);

  int64_t count() const;

  // These are in seconds, and NaN if nothing was added. `percent` is above 0; the rank is the nearest.
  double Percentile(double percent) const;
  double Mean() const;

 private:
  // Each power of two of nanoseconds has 2^kStepBits buckets.
  static constexpr int kStepBits = 7;

  std::array<std::atomic<int64_t>, (64 - kStepBits) << kStepBits> buckets_ = {};
  std::atomic<double> total_seconds_ = 0;
};

}  // namespace shardattn::load
