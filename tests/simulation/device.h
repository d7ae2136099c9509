// A device for one head of kChannels and queries of 0, so that an answer is the mean of the visible values.
// It does its work at once, and says so after a while.
#pragma once

#include <cmath>

#include "kernels/device.h"
#include "tests/simulation/world.h"

namespace shardattn::testing {

inline constexpr int kChannels = 8;
using Row = std::array<uint16_t, kChannels>;  // In bfloat16.

struct Mean {
  void Add(const Row& row) {
    for (int i = 0; i < kChannels; ++i) sums[i] += std::bit_cast<float>(uint32_t{row[i]} << 16);
    ++count;
  }
  float o(int channel) const { return count == 0 ? 0 : sums[channel] / count; }
  float lse() const { return std::log(count); }

  float sums[kChannels] = {};
  float count = 0;
};

class SimulatedPool final : public Pool {
 public:
  explicit SimulatedPool(const PoolShape& shape)
      : Pool(shape), slots_(static_cast<size_t>(shape.layers) * shape.pages * kPageTokens) {}

  Status Append(const RowLayouts& /*layouts*/, std::span<const TileRows> writes) override {
    ForEachRow(writes, [](Row& stored, std::byte* outside) { std::memcpy(&stored, outside, sizeof stored); });
    return absl::OkStatus();
  }

  Status Read(const RowLayouts& /*layouts*/, std::span<const TileRows> reads) override {
    ForEachRow(reads, [](Row& stored, std::byte* outside) { std::memcpy(outside, &stored, sizeof stored); });
    return absl::OkStatus();
  }

  uint64_t clamped_values() const override { return 0; }

  Status Attend(const Batch& batch, std::span<const CallIo> calls) override {
    for (const BatchEntry& entry : batch.entries) {
      const CallIo& call = calls[entry.call];
      for (int32_t query = 0; query < entry.queries.size(); ++query) {
        Mean mean;
        for (const Tile tile : std::span(batch.tiles).subspan(entry.first_tile, entry.tiles)) {
          const PositionRange seen =
              tile.positions().Intersect(batch.mask.Visible(entry.queries.begin + query));
          for (int32_t position = seen.begin; position < seen.end; ++position)
            mean.Add(At(call.layer, tile, position)[1]);
        }
        const int64_t token = entry.first_token + query;
        for (int i = 0; i < kChannels; ++i)
          reinterpret_cast<float*>(call.out)[token * kChannels + i] = mean.o(i);
        call.lse[token] = mean.lse();
      }
    }
    return absl::OkStatus();
  }

 private:
  std::span<std::byte> scratch() override { return scratch_; }

  std::array<Row, 2>& At(int64_t layer, Tile tile, int32_t position) {
    return slots_.at((layer * shape().pages + tile.page()) * kPageTokens + position % kPageTokens);
  }

  template <class Copy>
  void ForEachRow(std::span<const TileRows> all, Copy copy) {
    for (const auto& [planes, tile, layer] : all) {
      for (int i = 0; i < 2 * tile.size(); ++i)
        copy(At(layer, tile, tile.positions().begin + i / 2)[i % 2], planes[i % 2] + i / 2 * sizeof(Row));
    }
  }

  std::vector<std::array<Row, 2>> slots_;
  std::array<std::byte, 1000> scratch_;  // So small that a page's copy takes several rounds.
};

class SimulatedDevice final : public Device {
 public:
  // Each pool gets `pages`, whatever it asks for.
  SimulatedDevice(World& world, int32_t pages) : world_(world), pages_(pages) {}

  std::string name() const override { return "simulated"; }
  bool is_gpu() const override { return false; }

  // So slow that calls share launches, and long ones are sliced.
  DeviceRates rates() const override { return {.bytes_per_second = 2e8, .flops_per_second = 2e8}; }

  StatusOr<std::unique_ptr<Pool>> CreatePool(const PoolShape& shape) override {
    PoolShape own = shape;
    own.pages = pages_;
    return std::make_unique<SimulatedPool>(own);
  }
  StatusOr<std::unique_ptr<Pin>> PinHostMemory(std::span<std::byte> /*memory*/) override { return nullptr; }
  Status Merge(const MergeJob& /*job*/) override { return absl::InternalError("no state is that large"); }

  void WhenDone(Executor& /*executor*/, std::move_only_function<void(Status)> done) override {
    free_at_ = std::max(free_at_, world_.Now()) + world_.UpTo(std::chrono::microseconds(400));
    world_.After(free_at_ - world_.Now(), [done = std::move(done)]() mutable { done(absl::OkStatus()); });
  }

 private:
  World& world_;
  const int32_t pages_;
  Time free_at_;
};

}  // namespace shardattn::testing
