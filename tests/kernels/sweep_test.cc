// Seeded random shapes, placements and splits against the reference.
#include <cmath>
#include <cstdlib>
#include <deque>
#include <map>
#include <random>

#include "tests/support/backends.h"
#include "tests/support/rig.h"

namespace shardattn::testing {
namespace {

class Draw {
 public:
  explicit Draw(int seed) : random_(seed) {
    const DType dtype = OneOf({DType::kBFloat16, DType::kFloat16});
    out_dtype = OneOf({dtype, dtype, DType::kFloat32, DType::kScaledInt16});
    workers = OneOf({0, 0, 1, 2, 3, 8, 37});
    const int kv_heads = OneOf({1, 1, 2, 3, 8});
    const int heads = kv_heads * OneOf({1, 2, 3, 4, 5, 7, 8, 12, 16, 33, kv_heads == 1 ? 128 : 6});
    const int dim = OneOf({64, 128, 256, 8 * Between(1, 32), 8 * Between(1, 32)});
    const int value_dim = OneOf({dim, dim, dim, 8 * Between(1, 32)});
    const bool causal = Between(0, 3) > 0;
    const float peak = OneOf({0.2F, 1.0F, 1.0F, 6.0F});
    const float mean = OneOf({0.0F, 1.0F});
    const auto scale = static_cast<float>(OneOf({1.0, 0.37}) / std::sqrt(dim));

    for (int entry = OneOf({1, 2, 5}); entry > 0; --entry) {
      const int keys = NearAnEdge(OneOf({1, 4, 4, 12}));
      const int affordable = std::max<int>(1, kMaxProducts / ((keys + 1) * heads * (dim + value_dim)));
      // An error ratio means little over a handful of values, so the last entry brings enough of them.
      const int fewest = entry == 1 ? CeilDiv(256, heads * value_dim) : 0;
      const int queries = std::max(fewest, std::min(affordable, OneOf({1, 1, Between(0, 9), NearAnEdge(2)})));
      const std::vector<PositionRange> positions = Scatter(keys);
      problems.push_back({.q = Random({dtype, queries, heads, dim}, peak, 0),
                          .position = std::max(0, positions.back().end -
                                                      OneOf({queries, queries, Between(-5, keys + queries)})),
                          .k = Random({dtype, keys, kv_heads, dim}, 1, 0),
                          .v = Random({dtype, keys, kv_heads, value_dim}, 1, mean),
                          .key_positions = positions,
                          .scale = scale,
                          .causal = causal});
    }
  }

  std::vector<reference::Problem> problems;
  DType out_dtype;
  int workers;

 private:
  static constexpr int kMaxProducts = 10'000'000;  // For an entry, which bounds the reference's time.

  int Between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }

  template <class T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  // Next to a multiple of 16, which every tile and page edge is.
  int NearAnEdge(int max_pages) {
    return std::max(0, 16 * Between(0, 4 * max_pages) + OneOf({-1, 0, 1, Between(2, 14)}));
  }

  // The positions of `keys` tokens as one shard might hold them: one run, or several with gaps between.
  std::vector<PositionRange> Scatter(int keys) {
    std::vector<PositionRange> ranges;
    int begin = OneOf({0, 0, Between(1, 200), kMaxPosition - 10'000});
    for (int runs = OneOf({1, 1, 2, 4}); runs > 0; --runs) {
      const int size = runs == 1 ? keys : Between(0, keys);
      ranges.push_back({begin, begin + size});
      begin += size + Between(1, 100);
      keys -= size;
    }
    return ranges;
  }

  TensorView Random(const TensorShape& shape, float deviation, float mean) {
    return tensors_.emplace_back(HostTensor::Random(shape, random_(), deviation, mean)).view();
  }

  std::mt19937 random_;
  std::deque<HostTensor> tensors_;
};

class SweepTest : public BackendTest {
 protected:
  // SHARDATTN_SWEEP overrides the count: fewer under a sanitizer, or the whole sweep on a CPU.
  static int Draws() {
    const char* count = std::getenv("SHARDATTN_SWEEP");  // NOLINT(concurrency-mt-unsafe)
    if (count != nullptr) return std::stoi(count);
    return on_gpu() ? 4096 : 128;
  }
};

TEST_P(SweepTest, AgreesWithTheReference) {
  std::map<int, Rig> rigs;
  double worst = 0;
  for (int seed = 0; seed < Draws(); ++seed) {
    const Draw draw(seed);
    Rig& rig = rigs.try_emplace(draw.workers, device(), DeviceOptions{.workers = draw.workers}).first->second;
    PagedBatch batch(rig, draw.problems, 1 + seed % 2);
    const PagedBatch::Errors errors = batch.Compare(batch.Attend(draw.out_dtype));
    // Where one key dominates, the exact answer is nearly a stored value and rounds at no cost. What is left
    // then is the precision of the state's own type.
    const double precision = draw.out_dtype == DType::kScaledInt16 ? 0x1p-14 : 0x1p-20;
    const double ratio = errors.o.error() / std::max(errors.o.rounding(), precision / 2);
    EXPECT_LE(ratio, 2) << "seed " << seed << ", error " << errors.o.error();
    EXPECT_LT(errors.lse, 2e-5) << "seed " << seed;
    worst = std::max(worst, ratio);
  }
  std::cout << Draws() << " draws; the worst error is " << worst << " times the rounding\n";
}

RUN_ON(SweepTest, DevicesAndInstructionSets());

}  // namespace
}  // namespace shardattn::testing
