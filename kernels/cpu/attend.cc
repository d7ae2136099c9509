#include "kernels/cpu/attend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attend.cc"
#include "hwy/foreach_target.h"
// The order matters: what follows is compiled once for each instruction set.
#include "hwy/contrib/math/math-inl.h"
#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardattn::cpu::HWY_NAMESPACE {
namespace {

// A product keeps kRowsAtOnce × kVectorsAtOnce sums in half of the vector registers.
constexpr int kRowsAtOnce = 4;
constexpr int kVectorsAtOnce = kLanes == 16 ? 4 : 2;

using Channels = float[kMaxHeadDim];

// For each row r: out[r] = out[r] · keep[r] + Σ left[r][i] · right[i], over `inner` values of i and
// kVectors vectors of columns from `column` on. `right` has `width` columns of a 16-bit type.
struct Product {
  template <DType kDType, int kRows, int kVectors, class D>
  HWY_INLINE void Columns(D d, int column) const {
    constexpr int kStep = hn::MaxLanes(d);
    hn::Vec<D> sums[kRows][kVectors];
    for (auto& row : sums) {
      for (auto& sum : row) sum = hn::Zero(d);
    }
    for (int i = inner.begin; i < inner.end; ++i) {
      hn::Vec<D> stored[kVectors];
      for (int v = 0; v < kVectors; ++v) stored[v] = Load<kDType>(d, right, i * width + column + v * kStep);
      for (int r = 0; r < kRows; ++r) {
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] = hn::MulAdd(hn::Set(d, left[r][i]), stored[v], sums[r][v]);
      }
    }
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) {
        float* to = &out[r][column + v * kStep];
        hn::Store(keep == nullptr ? sums[r][v] : hn::MulAdd(hn::Load(d, to), hn::Set(d, keep[r]), sums[r][v]),
                  d, to);
      }
    }
  }

  template <DType kDType, int kRows>
  void Run() const {
    constexpr int kWide = kVectorsAtOnce * kLanes;
    const hn::CappedTag<float, 8> narrow;  // Every width is a multiple of 8.
    int column = 0;
    for (; column + kWide <= width; column += kWide) Columns<kDType, kRows, kVectorsAtOnce>(Floats(), column);
    for (; column < width; column += hn::MaxLanes(narrow)) Columns<kDType, kRows, 1>(narrow, column);
  }

  const Channels* left;
  const std::byte* right;
  PositionRange inner;
  int width;
  Channels* out;
  const float* keep;  // Null to overwrite `out`.
};

// Turns one row's scores for a page into probabilities, 0 outside `slots`, and adds them to `mass`.
// Returns the factor for the row's earlier values.
float Softmax(float* scores, PositionRange slots, float scale, Mass& mass) {
  // Below this a probability adds nothing in fp32, and would only bring slow subnormal arithmetic.
  constexpr float kNegligible = -60;
  const Floats d;
  auto highest = hn::Set(d, kEmpty);
  auto sum = hn::Zero(d);
  for (int i = 0; i < kPageTokens; i += kLanes) {
    const auto slot = hn::Iota(d, static_cast<float>(i));
    const auto visible = hn::And(slot >= hn::Set(d, static_cast<float>(slots.begin)),
                                 slot < hn::Set(d, static_cast<float>(slots.end)));
    const auto scaled = hn::Load(d, scores + i) * hn::Set(d, scale);
    // Max() and Exp() drop a NaN, so it enters the sum here; so does an overflow.
    sum = sum + hn::IfThenElseZero(visible, scaled * hn::Zero(d));
    const auto score = hn::IfThenElse(visible, scaled, hn::Set(d, kEmpty));
    highest = hn::Max(highest, score);
    hn::Store(score, d, scores + i);
  }
  const float keep = mass.Raise(hn::GetLane(hn::MaxOfLanes(d, highest)));
  for (int i = 0; i < kPageTokens; i += kLanes) {
    const auto exponent = hn::Load(d, scores + i) - hn::Set(d, mass.max);
    const auto counts = exponent > hn::Set(d, kNegligible);
    const auto probability = hn::IfThenElseZero(counts, hn::Exp(d, hn::IfThenElseZero(counts, exponent)));
    sum = sum + probability;
    hn::Store(probability, d, scores + i);
  }
  mass.sum += hn::GetLane(hn::SumOfLanes(d, sum));
  return keep;
}

void FinishRow(const Launch& launch, const RowBlock& block, int row, Mass mass, const float* values) {
  const CallIo& call = launch.calls[block.call];
  const int dim = launch.shape.value_dim;
  const int64_t index = block.TensorRow(row, launch.heads);
  StoreChannels({values, values + dim}, mass.Normalizer(), call.out_dtype,
                call.out + index * RowBytes(call.out_dtype, dim));
  call.lse[index] = mass.Lse();
}

// The running state of one work item.
template <DType kDType>
class BlockAttention {
 public:
  BlockAttention(Launch& launch, const WorkItem& item)
      : launch_(launch), item_(item), call_(launch.calls[item.block.call]) {
    const int dim = launch.shape.head_dim;
    for (int row = 0; row < item.block.rows; ++row) {
      std::fill_n(q_[row], dim, 0);
      std::fill_n(o_[row], launch.shape.value_dim, 0);
      const int64_t index = item.block.TensorRow(row, launch.heads);
      AddScaled<kDType>({q_[row], q_[row] + dim}, 1, call_.q + index * RowBytes(kDType, dim));
    }
  }

  void Run() {
    const int rows = item_.block.rows;
    for (const Tile tile : std::span(launch_.batch.tiles).subspan(item_.first_tile, item_.tiles)) {
      int row = 0;
      for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce) AddTile<kRowsAtOnce>(tile, row);
      for (; row + 2 <= rows; row += 2) AddTile<2>(tile, row);
      if (row < rows) AddTile<1>(tile, row);
    }
    const size_t dim = launch_.shape.value_dim;
    for (int row = 0; row < rows; ++row) {
      if (item_.scratch_row == WorkItem::kNone) {
        FinishRow(launch_, item_.block, row, masses_[row], o_[row]);
      } else {
        launch_.scratch_masses[item_.scratch_row + row] = masses_[row];
        std::copy_n(o_[row], dim, &launch_.scratch_values[(item_.scratch_row + row) * dim]);
      }
    }
  }

 private:
  template <int kRows>
  void AddTile(Tile tile, int first_row) {
    const PoolShape& shape = launch_.shape;
    const std::byte* keys = launch_.pool + strides_.Offset(call_.layer, tile.page(), item_.block.kv_head);
    HWY_ALIGN Channels scores[kRows];
    Product{q_ + first_row, keys, {0, shape.head_dim}, kPageTokens, scores, nullptr}.Run<kDType, kRows>();
    float keep[kRows];
    for (int row = 0; row < kRows; ++row) {
      const PositionRange visible =
          launch_.batch.mask.Visible(item_.block.Position(first_row + row, launch_.heads));
      keep[row] = Softmax(scores[row], tile.slots(visible), call_.scale, masses_[first_row + row]);
    }
    Product{scores, keys + strides_.values, tile.slots(), shape.value_dim, o_ + first_row, keep}
        .Run<kDType, kRows>();
  }

  HWY_ALIGN Channels q_[kBlockRows];
  HWY_ALIGN Channels o_[kBlockRows];
  Mass masses_[kBlockRows];
  Launch& launch_;
  const WorkItem& item_;
  const CallIo& call_;
  const PoolStrides strides_ = launch_.shape.strides();
};

}  // namespace

void AttendItem(Launch& launch, const WorkItem& item) {
  if (launch.shape.dtype == DType::kBFloat16) {
    BlockAttention<DType::kBFloat16>(launch, item).Run();
  } else {
    BlockAttention<DType::kFloat16>(launch, item).Run();
  }
}

void JoinSplits(const Launch& launch, const Join& join) {
  const size_t dim = launch.shape.value_dim;
  for (int row = 0; row < join.block.rows; ++row) {
    const auto scratch_row = [&](int part) { return join.scratch_row + part * join.block.rows + row; };
    Mass mass;
    for (int part = 0; part < join.parts; ++part) mass.Raise(launch.scratch_masses[scratch_row(part)].max);
    HWY_ALIGN Channels sums = {};
    for (int part = 0; part < join.parts; ++part) {
      const Mass part_mass = launch.scratch_masses[scratch_row(part)];
      if (part_mass.empty()) continue;
      AddScaled<DType::kFloat32>(
          {sums, dim}, mass.Add(part_mass),
          reinterpret_cast<const std::byte*>(&launch.scratch_values[scratch_row(part) * dim]));
    }
    FinishRow(launch, join.block, row, mass, sums);
  }
}

}  // namespace shardattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardattn::cpu {

HWY_EXPORT(AttendItem);
HWY_EXPORT(JoinSplits);

void AttendItem(Launch& launch, const WorkItem& item) { HWY_DYNAMIC_DISPATCH(AttendItem)(launch, item); }

void JoinSplits(const Launch& launch, const Join& join) { HWY_DYNAMIC_DISPATCH(JoinSplits)(launch, join); }

void WriteTile(std::byte* pool, const PoolShape& shape, const TileWrite& write) {
  const PositionRange slots = write.tile.slots();
  for (int head = 0; head < shape.kv_heads; ++head) {
    auto* keys =
        reinterpret_cast<uint16_t*>(pool + shape.strides().Offset(write.layer, write.tile.page(), head));
    uint16_t* values = keys + kPageTokens * shape.head_dim;
    for (int slot = slots.begin; slot < slots.end; ++slot) {
      const size_t row = (slot - slots.begin) * shape.kv_heads + head;
      const uint16_t* k = reinterpret_cast<const uint16_t*>(write.k) + row * shape.head_dim;
      const uint16_t* v = reinterpret_cast<const uint16_t*>(write.v) + row * shape.value_dim;
      for (int channel = 0; channel < shape.head_dim; ++channel)
        keys[channel * kPageTokens + slot] = k[channel];
      std::copy_n(v, shape.value_dim, values + slot * shape.value_dim);
    }
  }
}

}  // namespace shardattn::cpu
#endif
