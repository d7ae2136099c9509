// Seeded random shapes, formats, variants, placements and splits against the reference.
#include <cmath>
#include <cstdlib>
#include <deque>
#include <map>
#include <random>
#include <utility>

#include "base/cores.h"
#include "tests/support/kernel_test.h"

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
    reference::Problem common;
    common.latent = Between(0, 7) == 0;
    pool = {.layers = 1 + seed % 2,
            .dtype = dtype,
            .key_dtype = dtype,
            .value_dtype = dtype,
            .poison = seed % 3 != 0};
    if (Between(0, 1) == 0) DrawFormats(common.latent);
    const int key_dim =
        common.latent ? OneOf({64, 64, 8 * Between(1, 8)}) : Dim(*pool.key_dtype, OneOf({64, 128, 192, 256}));
    const int value_dim = common.latent
                              ? OneOf({512, 512, 16 * Between(1, 32)})
                              : Dim(*pool.value_dtype, CeilDiv(OneOf({key_dim, key_dim, 128}), 32) * 32);
    const int dim = key_dim + (common.latent ? value_dim : 0);
    const DType q_dtype = Between(0, *pool.key_dtype == kFp8 ? 1 : 7) == 0 ? DType::kFloat8 : dtype;
    peak = OneOf({0.2F, 1.0F, 1.0F, 6.0F});
    const float mean = OneOf({0.0F, 1.0F});
    const float value_size = OneOf({1.0F, 1.0F, 0.01F, 300.0F});
    common.scale = static_cast<float>(OneOf({1.0, 1.0, 0.37, -1.0}) / std::sqrt(dim));
    common.causal = Between(0, 3) > 0;
    if (Between(0, 1) == 0) DrawVariants(common, heads);
    if (q_dtype == DType::kFloat8 && Between(0, 1) == 0) common.q_scales = PerHead(heads, 0.3F, 1.2F);
    if (Between(0, 2) == 0) pool.scales = {0.013F, 0.021F * value_size};
    const bool custom = Between(0, 5) == 0;

    for (int entry = OneOf({1, 2, 5}); entry > 0; --entry) {
      const int keys = NearAnEdge(OneOf({1, 4, 4, 12, 24}));
      const int affordable = std::max<int>(1, kMaxProducts / ((keys + 1) * heads * (dim + value_dim)));
      // An error ratio means little over a handful of values, so the last entry brings enough of them.
      const int fewest = entry == 1 ? CeilDiv(256, heads * value_dim) : 0;
      const int queries = std::max(fewest, std::min(affordable, OneOf({1, 1, Between(0, 9), NearAnEdge(2)})));
      const std::vector<PositionRange> positions = Scatter(keys);
      reference::Problem& problem = problems.emplace_back(common);
      problem.q = Random({q_dtype, queries, heads, dim}, peak, 0);
      problem.position =
          std::max(0, positions.back().end - OneOf({queries, queries, Between(-5, keys + queries)}));
      problem.k = Random({dtype, keys, kv_heads, key_dim}, 1, 0);
      problem.v = Random({dtype, keys, kv_heads, value_dim}, common.latent ? 1 : value_size,
                         mean * (common.latent ? 1 : value_size));
      problem.key_positions = positions;
      if (custom) DrawCustomMask(problem);
    }
  }

  PoolOptions pool;
  std::vector<reference::Problem> problems;
  DType out_dtype;
  int workers;
  float peak;  // The deviation of the scores, at most.

 private:
  static constexpr int kMaxProducts = 10'000'000;  // For an entry, which bounds the reference's time.

  int Between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }

  template <class T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  int Dim(DType format, int usual) {
    const int unit = IsBlocks(format) ? 32 : (format == kFp8 ? 16 : 8);
    return OneOf({usual, usual, unit * Between(1, 256 / unit)});
  }

  void DrawFormats(bool latent) {
    const DType format = OneOf({kFp8, DType::kQ8, DType::kQ4});
    const auto mostly = [&] {
      return OneOf({format, format, format, OneOf({*pool.dtype, kFp8, DType::kQ8, DType::kQ4})});
    };
    if (!latent) pool.key_dtype = mostly();
    pool.value_dtype = latent ? kFp8 : mostly();
  }

  void DrawVariants(reference::Problem& problem, int heads) {
    if (Between(0, 2) == 0) problem.window = OneOf({1, Between(2, 63), NearAnEdge(4) + 1});
    if (Between(0, 3) == 0) problem.chunk = OneOf({Between(1, 63), NearAnEdge(4) + 1});
    if (Between(0, 2) == 0) problem.softcap = OneOf({1.5, 30.0, 1e6});
    if (Between(0, 2) == 0) problem.slopes = PerHead(heads, 0, 0.3F);
    if (Between(0, 2) == 0) problem.sinks = PerHead(heads, -3, 6);
  }

  // The mask is of a call of which these queries may be only a piece.
  void DrawCustomMask(reference::Problem& problem) {
    const auto queries = static_cast<int32_t>(problem.q.shape.tokens);
    problem.custom = {std::max(0, problem.position - OneOf({0, Between(0, 99)})),
                      problem.position + queries + OneOf({0, Between(0, 99)})};
    HostTensor& mask = tensors_.emplace_back(TensorShape{DType::kBits, queries, 1, 405});
    std::generate_n(static_cast<uint8_t*>(mask.mutable_view().data), mask.shape().bytes(), std::ref(random_));
    problem.custom_mask = mask.view();
  }

  std::vector<float> PerHead(int heads, float low, float high) {
    std::vector<float> values(heads);
    for (float& value : values) value = low + (high - low) * static_cast<float>(Between(0, 1000)) / 1000;
    return values;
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

class SweepTest : public KernelTest {
 protected:
  // SHARDATTN_SWEEP overrides the count: fewer under a sanitizer, or the whole sweep on a CPU.
  static int Draws() {
    const char* count = std::getenv("SHARDATTN_SWEEP");  // NOLINT(concurrency-mt-unsafe)
    if (count != nullptr) return std::stoi(count);
    return on_gpu() ? 4096 : 192;
  }

  using Rigs = std::map<std::pair<int, bool>, Rig>;  // By the arguments of options().

  // Returns the error, in roundings.
  static double Check(int seed, Rigs& rigs) {
    const Draw draw(seed);
    const bool by_rows_alone = draw.workers > 0 || seed % 5 < 3;
    Rig& rig = rigs.try_emplace({draw.workers, by_rows_alone}, device(), options(draw.workers, by_rows_alone))
                   .first->second;
    PagedBatch batch(rig, draw.problems, draw.pool);
    const PagedBatch::Errors errors = batch.Compare(batch.Attend(draw.out_dtype));
    // Where one key dominates, the exact answer is nearly a stored value and rounds at no cost. What is left
    // then is the precision of the state's own type.
    const double precision = draw.out_dtype == DType::kScaledInt16 ? 0x1p-14 : 0x1p-20;
    const double ratio = errors.o.error() / std::max(errors.o.rounding(), precision / 2);
    const PoolShape& shape = batch.pool().shape();
    const reference::Problem& last = draw.problems.back();
    SCOPED_TRACE(absl::StrCat("seed ", seed, ": ", Name(last.q.shape.dtype), " [", last.q.shape.tokens, ", ",
                              last.q.shape.heads, ", ", shape.head_dim, "] on ", shape.kv_heads, " of ",
                              Name(shape.key_dtype), " and ", Name(shape.value_dtype), " in ",
                              Name(shape.dtype), ", cap ", last.softcap));
    EXPECT_LE(ratio, 2) << "error " << errors.o.error();
    EXPECT_LT(errors.lse, LseTolerance(batch, draw.peak));
    return ratio;
  }
};

TEST_P(SweepTest, AgreesWithTheReference) {
  std::vector<double> worst(std::min(UsableCores(), 8));
  InParallel(worst.size(), [&](size_t share) {
    Rigs rigs;
    for (size_t seed = share; std::cmp_less(seed, Draws()); seed += worst.size())
      worst[share] = std::max(worst[share], Check(static_cast<int>(seed), rigs));
  });
  std::cout << Draws() << " draws; the worst error is " << std::ranges::max(worst) << " times the rounding\n";
}

RUN_ON(SweepTest, DevicesAndInstructionSets());

}  // namespace
}  // namespace shardattn::testing
