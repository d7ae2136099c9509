// What the tests of the attention kernels share.
#pragma once

#include <cmath>
#include <deque>

#include "tests/support/backends.h"
#include "tests/support/dtypes.h"
#include "tests/support/paged_batch.h"

namespace shardattn::testing {

inline constexpr int kDim = 64;

// Numbers of queries that take one head to the kernel for few rows, and to the one for many.
inline constexpr int kFewAndMany[] = {1, 70};

// For a 16-bit tensor, in which Set() would store NaN.
inline void SetMinusInfinity(HostTensor& tensor, int64_t index) {
  static_cast<uint16_t*>(tensor.mutable_view().data)[index] = tensor.shape().dtype == kBf16 ? 0xFF80 : 0xFC00;
}

class KernelTest : public BackendTest {
 protected:
  // The tensors live as long as the test.
  HostTensor& Keep(HostTensor tensor) { return tensors_.emplace_back(std::move(tensor)); }
  HostTensor& Filled(int tokens, float value, DType dtype = kBf16) {
    return Keep(HostTensor({dtype, tokens, 1, kDim}, value));
  }
  HostTensor& Random(const TensorShape& shape, float deviation = 1, float mean = 0) {
    return Keep(HostTensor::Random(shape, tensors_.size(), deviation, mean));
  }

  // With Q = 0, O is the mean of the visible V and LSE is the log of their count.
  reference::Problem Uniform(int queries, int keys, float value, DType dtype = kBf16) {
    return {.q = Filled(queries, 0, dtype).view(),
            .position = keys,
            .k = Filled(keys, 1, dtype).view(),
            .v = Filled(keys, value, dtype).view()};
  }

  static StateTensors Attend(std::vector<reference::Problem> problems, DType out = kFp32, int workers = 0,
                             const PoolOptions& pool = {}) {
    Rig rig(device(), options(workers));
    return PagedBatch(rig, std::move(problems), pool).Attend(out);
  }

  static double ExpectMatchesReference(std::vector<reference::Problem> problems, int workers = 0,
                                       const PoolOptions& pool = {}) {
    Rig rig(device(), options(workers));
    return ExpectMatchesReference(rig, std::move(problems), pool);
  }

  static double ExpectMatchesReference(Rig& rig, std::vector<reference::Problem> problems,
                                       const PoolOptions& pool) {
    PagedBatch batch(rig, std::move(problems), pool);
    const PagedBatch::Errors errors = batch.Compare(batch.Attend(batch.pool().shape().dtype));
    EXPECT_TRUE(errors.o.acceptable())
        << errors.o.error() << " against a rounding of " << errors.o.rounding();
    EXPECT_LT(errors.lse, LseTolerance(batch));
    return errors.o.error();
  }

  // The relative error allowed in an LSE. A GPU sums a block's codes with an offset. Hopper's prefill kernel
  // also rounds compressed keys to float16, and its fp8 tensor cores keep about 13 bits of a sum. Those
  // errors are in proportion to the scores' `deviation`, even where the LSE is near 0: 2e-4 of it, rms.
  static double LseTolerance(PagedBatch& batch, double deviation = 1) {
    const PoolShape& shape = batch.pool().shape();
    const auto many_rows = [&](const BatchEntry& entry) {
      return entry.queries.size() * batch.batch().query_heads / shape.kv_heads > 16;
    };
    const bool prefill = !GetParam().portable && std::ranges::any_of(batch.batch().entries, many_rows);
    const bool coarse = on_gpu() && (IsBlocks(shape.key_dtype) || (shape.key_dtype == kFp8 && prefill));
    return coarse ? 1e-3 * std::max(2.0, deviation) : 2e-5;
  }

  static void ExpectRow(const StateTensors& state, int row, float value, double keys) {
    for (int channel = 0; channel < kDim; ++channel)
      ASSERT_FLOAT_EQ(state.o.Get(row * kDim + channel), value) << "row " << row;
    ASSERT_FLOAT_EQ(state.lse.Get(row), std::log(keys)) << "row " << row;
  }

 private:
  std::deque<HostTensor> tensors_;
};
}  // namespace shardattn::testing
