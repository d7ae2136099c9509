#pragma once

#include <atomic>

#include "kernels/device.h"
#include "tests/support/must.h"

namespace shardattn::testing {

enum class Step : uint8_t { kNone, kAppend, kRead, kAttend, kWait };

// The CPU, but the step that `failing` names runs out of memory, once.
class TightDevice final : public Device {
 public:
  std::string name() const override { return "tight"; }
  bool is_gpu() const override { return false; }
  DeviceRates rates() const override { return cpu_->rates(); }
  StatusOr<std::unique_ptr<Pin>> PinHostMemory(std::span<std::byte> memory) override {
    return cpu_->PinHostMemory(memory);
  }
  Status Merge(const MergeJob& job) override { return cpu_->Merge(job); }

  StatusOr<std::unique_ptr<Pool>> CreatePool(const PoolShape& shape) override {
    return std::make_unique<TightPool>(*this, Must(cpu_->CreatePool(shape)));
  }

  void WhenDone(Executor& executor, std::move_only_function<void(Status)> done) override {
    cpu_->WhenDone(executor, [status = Try(Step::kWait), done = std::move(done)](const Status&) mutable {
      done(status);
    });
  }

  std::atomic<Step> failing = Step::kNone;

 private:
  class TightPool final : public Pool {
   public:
    TightPool(TightDevice& device, std::unique_ptr<Pool> pool)
        : Pool(pool->shape()), device_(device), pool_(std::move(pool)) {}

    Status Append(const RowLayouts& layouts, std::span<const TileRows> writes) override {
      RETURN_IF_ERROR(device_.Try(Step::kAppend));
      return pool_->Append(layouts, writes);
    }
    Status Read(const RowLayouts& layouts, std::span<const TileRows> reads) override {
      RETURN_IF_ERROR(device_.Try(Step::kRead));
      return pool_->Read(layouts, reads);
    }
    Status Attend(const Batch& batch, std::span<const CallIo> calls) override {
      RETURN_IF_ERROR(device_.Try(Step::kAttend));
      return pool_->Attend(batch, calls);
    }
    uint64_t clamped_values() const override { return 0; }

   private:
    std::span<std::byte> scratch() override { return scratch_; }

    TightDevice& device_;
    const std::unique_ptr<Pool> pool_;
    std::vector<std::byte> scratch_ = std::vector<std::byte>(2 << 20);
  };

  Status Try(Step step) {
    if (step != failing) return absl::OkStatus();
    failing = Step::kNone;
    return absl::ResourceExhaustedError("out of memory");
  }

  const std::unique_ptr<Device> cpu_ = Must(OpenDevice("cpu"));
};

}  // namespace shardattn::testing
