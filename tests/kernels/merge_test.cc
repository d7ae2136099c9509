#include "kernels/cpu/merge.h"

#include <algorithm>
#include <cmath>

#include "kernels/state.h"
#include "kernels/types/floats.h"
#include "tests/support/backends.h"
#include "tests/support/dtypes.h"
#include "tests/support/paged_batch.h"

namespace shardattn::testing {
namespace {

StateTensors Row(float o, float lse) {
  return {HostTensor({kFp32, 1, 1, 64}, o), HostTensor({kFp32, 1, 1, 1}, lse)};
}

void ExpectSame(const StateTensors& actual, const StateTensors& expected) {
  EXPECT_EQ(reference::Decode(actual.o.view()), reference::Decode(expected.o.view()));
  EXPECT_EQ(actual.lse.Get(0), expected.lse.Get(0));
}

using MergeKernelTest = BackendTest;

TEST_P(MergeKernelTest, EmptyStatesMergeToEmptyWhateverTheirValues) {
  Rig rig(device());
  for (const float junk : {0.0F, NAN, INFINITY, 123.0F}) {
    ExpectSame(rig.Merge({Row(junk, kEmpty), Row(junk, kEmpty)}, kFp32), Row(0, kEmpty));
  }
}

TEST_P(MergeKernelTest, NoStatesMergeToEmpty) {
  ExpectSame(Rig(device()).Merge({}, {kFp32, 1, 1, 64}, kFp32), Row(0, kEmpty));
}

TEST_P(MergeKernelTest, EmptyStatesChangeNothingInAnyOrderOrNesting) {
  Rig rig(device());
  const std::vector<StateTensors> states = {Row(0, kEmpty), Row(NAN, kEmpty), Row(2, 0.5)};
  std::vector<int> order = {0, 1, 2};
  do {
    const StateTensors& a = states[order[0]];
    const StateTensors& b = states[order[1]];
    const StateTensors& c = states[order[2]];
    ExpectSame(rig.Merge({a, b, c}, kFp32), Row(2, 0.5));
    ExpectSame(rig.Merge({rig.Merge({a, b}, kFp32), c}, kFp32), Row(2, 0.5));
  } while (std::ranges::next_permutation(order).found);
}

TEST_P(MergeKernelTest, ANanOrAnOverflowShowsAsNan) {
  Rig rig(device());
  for (const StateTensors& bad : {Row(0, NAN), Row(0, INFINITY), Row(NAN, 0), Row(INFINITY, 0)}) {
    for (const StateTensors& other : {Row(1, 0), Row(0, kEmpty)}) {
      EXPECT_TRUE(std::isnan(rig.Merge({other, bad}, DType::kFloat16).o.Get(0)));
      EXPECT_TRUE(std::isnan(rig.Merge({bad, other, other, other, other}, kFp32).o.Get(0)));
    }
  }
  EXPECT_TRUE(std::isnan(rig.Merge({Row(0, kEmpty), Row(0, NAN)}, kFp32).lse.Get(0)));
}

TEST_P(MergeKernelTest, FarApartLsesDoNotOverflow) {
  Rig rig(device());
  ExpectSame(rig.Merge({Row(1, -3e38), Row(2, 3e38), Row(3, 0)}, kFp32), Row(2, 3e38));
  ExpectSame(rig.Merge({Row(0, kEmpty), Row(5, -3e38)}, kFp32), Row(5, -3e38));
}

TEST_P(MergeKernelTest, AnyTypeCountAndHeadSizeMatchesTheReference) {
  Rig rig(device());
  uint64_t seed = 0;
  for (const DType dtype : {kFp32, DType::kBFloat16, DType::kFloat16}) {
    for (const DType out_dtype : {kFp32, DType::kBFloat16, DType::kFloat16}) {
      for (const auto& [count, dim] : {std::pair{1, 128},
                                       {2, 1},
                                       {2, 64},
                                       {3, 7},
                                       {5, 100},
                                       {8, 576},
                                       {9, 1031},
                                       {kMaxMergeStates, 8}}) {
        std::vector<StateTensors> states;
        std::vector<reference::State> exact_states;
        for (int i = 0; i < count; ++i) {
          StateTensors& state =
              states.emplace_back(StateTensors{HostTensor::Random({dtype, 11, 3, dim}, ++seed),
                                               HostTensor::Random({kFp32, 11, 3, 1}, ++seed, 3, 50)});
          state.lse.Set(i % 33, kEmpty);
          exact_states.push_back({reference::Decode(state.o.view()), reference::Decode(state.lse.view())});
        }
        const StateTensors merged = rig.Merge(states, out_dtype);
        const reference::State exact = reference::Merge(exact_states);
        reference::ErrorMeter meter(out_dtype);
        meter.Add(merged.o.view(), exact.o);
        EXPECT_LE(meter.error(), (out_dtype == kFp32 ? 0 : meter.rounding()) + 1e-6)
            << Name(dtype) << " " << count << " " << dim;
        EXPECT_LT(LseError(merged.lse.view(), exact.lse), 1e-6);
      }
    }
  }
}

TEST_P(MergeKernelTest, SixtyFourInt16StatesCostNoAccuracy) {
  Rig rig(device());
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const HostTensor q = HostTensor::Random({dtype, 2, 32, 128}, 1);
    const HostTensor k = HostTensor::Random({dtype, 8192, 1, 128}, 2);
    const HostTensor v = HostTensor::Random(k.shape(), 3, 1, 0.05);
    const auto part = [&](int first, int count) {
      return PagedBatch(rig, {{.q = q.view(),
                               .k = k.tokens(first, count),
                               .v = v.tokens(first, count),
                               .scale = 0.125,
                               .causal = false}});
    };
    std::vector<StateTensors> states(64);
    for (int shard = 0; shard < 64; ++shard)
      states[shard] = part(shard * 128, 128).Attend(DType::kScaledInt16);
    PagedBatch whole = part(0, 8192);
    EXPECT_LT(whole.Compare(rig.Merge(states, dtype)).o.error(),
              1.1 * whole.Compare(whole.Attend(dtype)).o.error());
  }
}

TEST_P(MergeKernelTest, NarrowingRoundsToNearestEvenAndSaturates) {
  Rig rig(device());
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    // Every finite value, each midpoint between two, and the floats on either side of it.
    std::vector<float> inputs = {3.4e38, -3.4e38};
    std::vector<float> expected = {LargestHalf(dtype), -LargestHalf(dtype)};
    for (uint16_t bits = dtype == DType::kBFloat16 ? 0x80 : 0; WidenHalf(dtype, bits) < LargestHalf(dtype);
         ++bits) {
      const float low = WidenHalf(dtype, bits);
      const float high = WidenHalf(dtype, bits + 1);
      const auto middle = static_cast<float>((double{low} + high) / 2);
      ASSERT_EQ(low, reference::Decode({{dtype, 1, 1, 1}, &bits})[0]);
      inputs.insert(inputs.end(), {low, std::nextafter(middle, low), -middle, std::nextafter(middle, high)});
      expected.insert(expected.end(), {low, low, bits % 2 == 0 ? -low : -high, high});
    }
    const TensorView view{{kFp32, 1, 1, std::ssize(inputs)}, inputs.data()};
    const HostTensor merged = rig.Merge({{HostTensor::CopyOf(view), Row(0, 0).lse}}, dtype).o;
    HostTensor narrowed(merged.shape());
    cpu::Narrow(inputs, dtype, static_cast<std::byte*>(narrowed.mutable_view().data));
    for (int64_t i = 0; i < merged.size(); ++i) {
      ASSERT_EQ(merged.Get(i), expected[i]) << inputs[i];
      ASSERT_EQ(narrowed.Get(i), expected[i]) << inputs[i];
      ASSERT_EQ(WidenHalf(dtype, NarrowHalf(dtype, inputs[i])), expected[i]) << inputs[i];
    }
  }
}

RUN_ON(MergeKernelTest, DevicesAndInstructionSets());

}  // namespace
}  // namespace shardattn::testing
