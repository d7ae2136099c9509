// Compressed caches: what is stored, and how well it is attended over.
#include <numeric>

#include "kernels/types/floats.h"
#include "tests/support/kernel_test.h"

namespace shardattn::testing {
namespace {

constexpr DType kQ8 = DType::kQ8;
constexpr DType kQ4 = DType::kQ4;
constexpr DType kFormats[] = {kFp8, kQ8, kQ4};

// FNV-1a.
uint64_t Digest(const HostTensor& tensor) {
  uint64_t digest = 14695981039346656037U;
  for (const uint8_t byte :
       std::span(static_cast<const uint8_t*>(tensor.view().data), tensor.shape().bytes()))
    digest = (digest ^ byte) * 1099511628211;
  return digest;
}

class FormatsTest : public KernelTest {
 protected:
  struct Stored {
    HostTensor bytes;
    std::vector<double> values;
    HostTensor narrow;
    uint64_t clamped;
  };

  // Stores the tensor as keys and as values, which a CPU lays out differently.
  Stored Store(const HostTensor& tensor, DType format, std::optional<float> scale = std::nullopt,
               DType dtype = kBf16) {
    const HostTensor q({dtype, 0, tensor.shape().heads, tensor.shape().dim});
    PoolOptions pool{.key_dtype = format, .value_dtype = format};
    if (scale) pool.scales = {*scale, *scale};
    Rig rig(device(), options());
    PagedBatch batch(rig, {{.q = q.view(), .k = tensor.view(), .v = tensor.view()}}, pool);
    const auto [k, v] = batch.Read(0, /*as_stored=*/true);
    EXPECT_TRUE(k == v);
    return {k, reference::Decode(k.view()), batch.Read(0, /*as_stored=*/false)[0],
            batch.pool().clamped_values() / 2};
  }

  HostTensor& Row(std::initializer_list<float> first) {
    HostTensor& row = Filled(1, 0);
    for (const float& value : first) row.Set(&value - first.begin(), value);
    return row;
  }
};
using LargeFormatsTest = FormatsTest;

// Rows of many sizes, with the ties and repeated peaks that bfloat16 is full of.
HostTensor ManySizes() {
  HostTensor tensor = HostTensor::Random({kBf16, 200, 3, 96}, 7);
  for (int64_t i = 0; i < tensor.size(); ++i)
    tensor.Set(i, std::ldexp(tensor.Get(i), static_cast<int>(i / 32 % 47) - 30));
  return tensor;
}

TEST_P(FormatsTest, BlocksAreGgmlsBitForBit) {
  // The digests of what the gguf package, version 0.19.0, makes of the same values.
  EXPECT_EQ(Digest(Store(ManySizes(), kQ8).bytes), 0xebfdc027cad1ab3fU);
  EXPECT_EQ(Digest(Store(ManySizes(), kQ4).bytes), 0x6d1313b165016667U);
}

TEST_P(FormatsTest, Float8RoundsEveryValueToTheNearestCode) {
  HostTensor all({kBf16, 512, 1, kDim});
  for (int bits = 0; bits < 1 << 15; ++bits)
    all.Set(bits,
            std::min(WidenHalf(kBf16, std::min(bits, 0x7F7F)), 448.0F) * (bits % 3 == 0 ? -1.0F : 1.0F));
  HostTensor codes({DType::kFloat8, 1, 1, 127});
  std::iota(static_cast<uint8_t*>(codes.mutable_view().data),
            static_cast<uint8_t*>(codes.mutable_view().data) + 127, 0);
  const std::vector<double> grid = reference::Decode(codes.view());
  const Stored stored = Store(all, kFp8, 1);
  for (int i = 0; i < all.size(); ++i) {
    const auto rank = [&](const double& value) {
      return std::pair(std::abs(value - std::abs(all.Get(i))), (&value - grid.data()) % 2);
    };
    ASSERT_EQ(stored.values[i], std::copysign(*std::ranges::min_element(grid, {}, rank), all.Get(i)))
        << all.Get(i);
  }
  EXPECT_EQ(stored.clamped, 0);
}

TEST_P(FormatsTest, Float8NeedsNoCalibration) {
  HostTensor& tensor = Random({kBf16, 81, 2, kDim});
  for (int64_t i = 0; i < tensor.size(); ++i)
    tensor.Set(i, std::ldexp(tensor.Get(i), static_cast<int>(i / kDim % 81) - 40));
  const Stored stored = Store(tensor, kFp8);
  for (int64_t i = 0; i < tensor.size(); ++i)
    ASSERT_NEAR(stored.values[i], tensor.Get(i),
                std::abs(tensor.Get(i)) / 16 + std::ldexp(1e-5, i / kDim % 81 - 40));
  EXPECT_EQ(stored.clamped, 0);
}

TEST_P(FormatsTest, Float8SaturatesAndCounts) {
  const Stored stored = Store(Row({448, 480, 1000, -1000}), kFp8, 1);
  EXPECT_EQ(std::vector(stored.values.begin(), stored.values.begin() + 5),
            (std::vector<double>{448, 448, 448, -448, 0}));
  EXPECT_EQ(stored.clamped, 3);
}

TEST_P(FormatsTest, AScaleNeitherOverflowsNorDividesByZero) {
  for (const DType format : kFormats) {
    SCOPED_TRACE(Name(format));
    EXPECT_EQ(Store(Filled(1, 0), format).values, std::vector<double>(kDim));
    EXPECT_EQ(Store(Filled(1, 1e-38), format).values, std::vector<double>(kDim));
    for (const float huge : {1e7F, -1e7F}) {
      const Stored stored = Store(Row({huge}), format);
      const double largest = format == kFp8 ? Row({1e7}).Get(0) : 65504 * (format == kQ8 ? 127 : 8);
      EXPECT_EQ(stored.values[0], std::copysign(largest, huge));
      EXPECT_EQ(stored.clamped, format == kFp8 ? 0 : 1);
    }
  }
}

TEST_P(FormatsTest, ANanOrAnInfinityShowsAsNanAndSpoilsNoOtherSequence) {
  for (const DType format : kFormats) {
    for (const int queries : kFewAndMany) {
      for (const float bad : {NAN, INFINITY}) {
        HostTensor& spoilt = Filled(200, 1);
        static_cast<uint16_t*>(spoilt.mutable_view().data)[70 * kDim + 3] =
            std::bit_cast<uint32_t>(bad) >> 16;
        std::vector problems(3, Uniform(queries, 200, 0));
        problems[0].k = problems[1].v = spoilt.view();
        const StateTensors state = Attend(problems, kFp32, 0, {.key_dtype = format, .value_dtype = format});
        SCOPED_TRACE(absl::StrCat(Name(format), " with ", queries, " queries and ", bad));
        EXPECT_TRUE(std::isnan(state.o.Get(3)));
        EXPECT_TRUE(std::isnan(state.o.Get(queries * kDim + 3)));
        ExpectRow(state, 2 * queries, 0, 200);
      }
    }
  }
}

TEST_P(FormatsTest, WhatIsReadAsStoredGoesBackUnchangedAndIn16BitsIsRoundedOnce) {
  for (const DType dtype : {kBf16, kFp16}) {
    for (const DType format : {dtype, kFp8, kQ8, kQ4}) {
      const Stored stored = Store(Random({dtype, 131, 3, 96}), format, std::nullopt, dtype);
      EXPECT_TRUE(Store(stored.bytes, format, std::nullopt, dtype).bytes == stored.bytes) << Name(format);
      reference::ErrorMeter meter(dtype);
      meter.Add(stored.narrow.view(), stored.values);
      EXPECT_EQ(meter.error(), meter.rounding()) << Name(format);
    }
  }
}

TEST_P(FormatsTest, APageCostsItsCodesAndScalesAndNothingMore) {
  for (const auto& [format, row_bytes] : {std::pair{kFp8, 132}, {kQ8, 136}, {kQ4, 72}}) {
    const PoolShape shape{.key_dtype = format,
                          .value_dtype = format,
                          .layers = 3,
                          .pages = 5,
                          .kv_heads = 8,
                          .head_dim = 128,
                          .value_dim = 128};
    EXPECT_EQ(shape.bytes(), 3 * 5 * 64 * 8 * 2 * row_bytes);
  }
}

TEST_P(FormatsTest, AFewQueriesOnGroupsOfSixMatchTheReference) {
  for (const int dim : {128, 256}) {
    const HostTensor& k = Random({kBf16, 1024, 4, dim});
    const HostTensor& v = Random(k.shape());
    std::vector<reference::Problem> problems;
    for (int queries = 1; queries <= 9; ++queries)
      problems.push_back({.q = Random({kBf16, queries, 24, dim}).view(),
                          .position = 1024 - queries,
                          .k = k.view(),
                          .v = v.view(),
                          .scale = 0.08});
    for (const auto& [keys, values] : {std::pair{kFp8, kFp8}, {kQ8, kQ8}, {kQ4, kQ4}, {kQ8, kQ4}}) {
      SCOPED_TRACE(absl::StrCat(Name(keys), " and ", Name(values), " of size ", dim));
      ExpectMatchesReference(problems, 0, {.key_dtype = keys, .value_dtype = values});
    }
  }
}

TEST_P(FormatsTest, AFewQueriesPastAWholeBlockMatchTheReference) {
  const HostTensor& k = Random({kBf16, 1024, 2, kDim});
  const HostTensor& v = Random(k.shape());
  std::vector<reference::Problem> problems;
  for (const int queries : {21, 22, 25, 26, 43})
    problems.push_back({.q = Random({kBf16, queries, 12, kDim}).view(),
                        .position = 1024 - queries,
                        .k = k.view(),
                        .v = v.view(),
                        .scale = 0.08});
  Rig rig(device(), options(/*workers=*/2, /*by_rows_alone=*/false));
  ExpectMatchesReference(rig, problems, {.key_dtype = kQ4, .value_dtype = kQ4});
}

// The sweep's draws are small, and reach the rarer kernels only now and then. Here each one that is compiled
// has a worker go round its rings, through several items.
TEST_P(FormatsTest, EveryKernelOfEveryPairOfFormatsAndHeadSizesIsRight) {
  constexpr int kKeys = 5 * kPageTokens + 7;
  Rig rig(device(), options(/*workers=*/1));
  for (const auto& [dim, value_dim] : {std::pair{64, 64}, {128, 128}, {192, 128}, {256, 256}}) {
    for (const auto& [dtype, q_dtype] : {std::pair{kBf16, kBf16}, {kFp16, kFp16}, {kBf16, DType::kFloat8}}) {
      const HostTensor& k = Random({dtype, kKeys, 1, dim});
      const HostTensor& v = Random({dtype, kKeys, 1, value_dim}, 1, 1);
      std::vector<reference::Problem> problems;
      for (const int rows : {8, 16, 24, 32, 64, on_gpu() ? 400 : 1})
        problems.push_back({.q = Random({q_dtype, rows, 1, dim}).view(),
                            .position = kKeys,
                            .k = k.view(),
                            .v = v.view(),
                            .scale = 0.08});
      for (const DType keys : {dtype, kFp8, kQ8, kQ4}) {
        for (const DType values : {dtype, kFp8, kQ8, kQ4}) {
          if (!on_gpu() && (keys != values || q_dtype != kBf16)) continue;  // It has one kernel.
          PagedBatch batch(rig, problems, {.dtype = dtype, .key_dtype = keys, .value_dtype = values});
          EXPECT_TRUE(batch.Compare(batch.Attend(dtype), /*queries=*/32).o.acceptable())
              << Name(q_dtype) << " on " << Name(keys) << " of " << dim << " and " << Name(values);
        }
      }
    }
  }
}

TEST_P(FormatsTest, AQueryOfAnySizeIsRightAndAnInfiniteOneSpoilsOnlyItsRow) {
  // Those of 2e-6 are all subnormal in float16.
  for (const auto& [dtype, size] :
       {std::pair{kFp16, 2e-6F}, {kFp16, 5e3F}, {kBf16, 1e-15F}, {kBf16, 1e15F}}) {
    for (const int queries : {7, 70}) {
      const HostTensor& k = Random({dtype, 100, 1, kDim});
      const HostTensor& v = Random(k.shape());
      for (const DType format : {dtype, kFp8, kQ8, kQ4}) {
        SCOPED_TRACE(absl::StrCat(queries, " of ", size, " in ", Name(dtype), " on ", Name(format)));
        HostTensor& q = Random({dtype, queries, 1, kDim}, size);
        const reference::Problem problem{
            .q = q.view(), .position = 100, .k = k.view(), .v = v.view(), .scale = 0.125F / size};
        const PoolOptions pool{.dtype = dtype, .key_dtype = format, .value_dtype = format};
        ExpectMatchesReference({problem}, 0, pool);
        SetMinusInfinity(q, 3 * kDim - 1);
        const StateTensors state = Attend({problem}, kFp32, 0, pool);
        for (int row = 0; row < queries; ++row) EXPECT_EQ(std::isnan(state.lse.Get(row)), row == 2) << row;
      }
    }
  }
}

TEST_P(FormatsTest, ScalesThatHoldForAStretchAndThenChangeAreEachApplied) {
  // A token's first channel sets its scale, which is too large for float16. Queries are 0 there.
  const auto stretches = [&](std::initializer_list<std::pair<int, float>> ends_and_sizes) {
    HostTensor& tensor = Random({kBf16, 1050, 1, 128}, 1e4);
    int token = 0;
    for (const auto& [end, size] : ends_and_sizes) {
      for (; token < end; ++token) tensor.Set(token * 128, size);
    }
    return tensor.view();
  };
  const TensorView k = stretches({{256, 6e4}, {512, 15e4}, {800, 6e4}, {1050, 9e4}});
  const TensorView v = stretches({{384, 7e4}, {700, 20e4}, {1050, 7e4}});
  for (const DType q_dtype : {kBf16, DType::kFloat8}) {
    HostTensor& q = Random({q_dtype, 70, 1, 128});
    for (int row = 0; row < 70; ++row) q.Set(row * 128, 0);
    ExpectMatchesReference({{.q = q.view(), .position = 1050, .k = k, .v = v, .scale = 8e-6}}, /*workers=*/1,
                           {.dtype = kBf16, .key_dtype = kFp8, .value_dtype = kFp8, .poison = false});
  }
}

TEST_P(FormatsTest, AHiddenTokenOfAnySizeChangesNothing) {
  HostTensor& k = Random({kBf16, 100, 1, kDim});
  HostTensor& v = Random(k.shape(), 0.01);
  k.SetRow(99, 1e12);
  v.SetRow(99, 1e12);
  for (const auto& [keys, values] :
       {std::pair{kFp8, kFp8}, {kQ8, kQ8}, {kQ4, kQ4}, {kBf16, kQ8}, {kQ8, kBf16}}) {
    for (const int queries : {8, 70}) {
      SCOPED_TRACE(absl::StrCat(Name(keys), " and ", Name(values), " with ", queries, " queries"));
      ExpectMatchesReference({{.q = Random({kBf16, queries, 1, kDim}).view(),
                               .position = 99 - queries,
                               .k = k.view(),
                               .v = v.view(),
                               .scale = 0.125}},
                             0, {.key_dtype = keys, .value_dtype = values});
    }
  }
}

TEST_P(LargeFormatsTest, ErrorStaysThatOfBFloat16AtAnyLength) {
  const int longest = on_gpu() ? 262144 : 32768;
  const HostTensor& k = Random({kBf16, longest, 1, 128});
  const HostTensor* vs[] = {&Random(k.shape()), &Random(k.shape(), 1, 1)};
  double worst = 0;
  for (const DType format : kFormats) {
    for (const int keys : {1024, longest}) {
      std::vector<reference::Problem> problems;
      for (const HostTensor* v : vs) {
        for (const float peak : {0.2F, 8.0F}) {
          for (const int queries : {2, on_gpu() ? 10 : 1})
            problems.push_back({.q = Random({kBf16, queries, 4, 128}, peak).view(),
                                .position = keys,
                                .k = k.tokens(0, keys),
                                .v = v->tokens(0, keys),
                                .scale = 0.088});
        }
      }
      Rig rig(device(), options());
      PagedBatch batch(rig, problems, {.key_dtype = format, .value_dtype = format});
      const StateTensors state = batch.Attend(kBf16);
      for (size_t i = 0; i < problems.size(); ++i) problems[i] = batch.Stored(i);
      std::vector<double> errors(problems.size());
      InParallel(problems.size(), [&](size_t i) {
        reference::ErrorMeter meter(kBf16);
        meter.Add(state.o.tokens(batch.batch().entries[i].first_token, problems[i].q.shape.tokens),
                  reference::Attend(problems[i]).o);
        errors[i] = meter.error();
      });
      for (const double error : errors) EXPECT_LE(error, 4e-3) << Name(format) << " over " << keys;
      worst = std::max(worst, std::ranges::max(errors));
    }
  }
  std::cout << "the worst error is " << worst << "\n";
}

TEST_P(LargeFormatsTest, APlantedKeyIsFoundAtEveryDepth) {
  constexpr int kKeys = 262144;
  constexpr int kDepths = 64;
  const HostTensor& q = Random({kBf16, kDepths, 1, kDim});
  HostTensor& k = Random({kBf16, kKeys, 1, kDim});
  const HostTensor& v = Random(k.shape());
  const auto place = [](int depth) { return depth * (kKeys - 1) / (kDepths - 1); };
  for (int i = 0; i < q.size(); ++i) k.Set(int64_t{place(i / kDim)} * kDim + i % kDim, 8 * q.Get(i));
  for (const DType format : kFormats) {
    Rig rig(device(), options());
    PagedBatch batch(rig, {{.q = q.view(), .position = kKeys, .k = k.view(), .v = v.view(), .scale = 0.125}},
                     {.key_dtype = format, .value_dtype = format});
    const HostTensor stored = batch.Read(0, /*as_stored=*/false)[1];
    const auto expect_found = [&](const StateTensors& state) {
      for (int i = 0; i < q.size(); ++i)
        ASSERT_NEAR(state.o.Get(i), stored.Get(int64_t{place(i / kDim)} * kDim + i % kDim), 0.02)
            << Name(format) << " at " << place(i / kDim);
    };
    expect_found(batch.Attend(kFp32));
    if (!on_gpu()) continue;
    batch.SeparateQueries();
    expect_found(batch.Attend(kFp32));
  }
}

RUN_ON(FormatsTest, DevicesAndInstructionSets());
RUN_ON(LargeFormatsTest, DevicesAndKernels());

}  // namespace
}  // namespace shardattn::testing
