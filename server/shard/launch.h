#pragma once

#include <vector>

#include "kernels/device.h"

namespace shardattn {

// The work of several calls on one pool, gathered so that it takes one append and one attention kernel.
class Launch {
 public:
  // Starts over, keeping its memory.
  void Reset(Pool& pool, const DeviceRates& rates, double seconds) {
    pool_ = &pool;
    rates_ = rates;
    seconds_ = seconds;
    seconds_spent_ = 0;
    status_ = absl::OkStatus();
    writes.clear();
    batch.entries.clear();
    batch.tiles.clear();
    calls.clear();
  }

  // Times are rough estimates.
  const DeviceRates& rates() const { return rates_; }
  double seconds_spent() const { return seconds_spent_; }
  double seconds_left() const { return seconds_ - seconds_spent_; }
  void Spend(double seconds) { seconds_spent_ += seconds; }

  // Starts the writes gathered so far, which orders them before any that follow.
  void FlushWrites() {
    if (!writes.empty()) status_.Update(pool_->Append(writes));
    writes.clear();
  }

  Status Submit() {
    FlushWrites();
    if (!batch.entries.empty()) status_.Update(pool_->Attend(batch, calls));
    return status_;
  }

  std::vector<TileWrite> writes;
  Batch batch;
  std::vector<CallIo> calls;

 private:
  Pool* pool_ = nullptr;
  DeviceRates rates_{};
  double seconds_ = 0;
  double seconds_spent_ = 0;
  Status status_;
};

}  // namespace shardattn
