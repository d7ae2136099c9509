#include "kernels/cpu/attend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attend.cc"
#include "hwy/foreach_target.h"
// The order matters: what follows is compiled once for each instruction set.
#include "kernels/cpu/products-inl.h"
#include "kernels/cpu/softmax-inl.h"
#include "kernels/score.h"

HWY_BEFORE_NAMESPACE();
namespace shardattn::cpu::HWY_NAMESPACE {
namespace {

void FinishRow(const Launch& launch, const RowBlock& block, int row, Mass mass, const float* values) {
  const CallIo& call = launch.calls[block.call];
  const int dim = launch.shape.value_dim;
  const size_t index = block.TensorRow(row, launch.heads);
  const float normalizer = mass.Finish(call.TermsOf(block.Head(row, launch.heads)).sink);
  StoreChannels({values, values + dim}, normalizer, call.out_dtype,
                call.out + index * RowBytes(call.out_dtype, dim));
  call.lse[index] = mass.Lse();
}

// The running state of one work item.
class BlockAttention {
 public:
  BlockAttention(Launch& launch, const WorkItem& item)
      : launch_(launch), item_(item), call_(launch.calls[item.block.call]) {
    for (int row = 0; row < item.block.rows; ++row) {
      LoadQuery(row);
      std::fill_n(o_[row], launch.shape.value_dim, 0);
      rules_[row] = {call_, call_.TermsOf(item.block.Head(row, launch.heads)), 1};
    }
  }

  void Run() {
    const int rows = item_.block.rows;
    const auto tiles = std::span(launch_.batch.tiles).subspan(item_.first_tile, item_.tiles);
    for (size_t i = 0; i < tiles.size(); ++i)
      AddTile(tiles[i], {HeadOf(tiles[i]), HeadOf(tiles[std::min(i + 1, tiles.size() - 1)])});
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
  void LoadQuery(int row) {
    const DType dtype = launch_.batch.float8_queries ? DType::kFloat8 : launch_.shape.dtype;
    const std::span q(q_[row], launch_.shape.head_dim);
    const std::byte* from = call_.q + item_.block.TensorRow(row, launch_.heads) * RowBytes(dtype, q.size());
    std::ranges::fill(q, 0);
    if (dtype == DType::kBFloat16) return AddScaled<DType::kBFloat16>(q, 1, from);
    if (dtype == DType::kFloat16) return AddScaled<DType::kFloat16>(q, 1, from);
    std::transform(from, from + q.size(), q.begin(),
                   [](std::byte code) { return WidenFloat8(static_cast<uint8_t>(code)); });
  }

  const std::byte* HeadOf(Tile tile) const {
    return launch_.pool + layout_.Offset(call_.layer, tile.page(), item_.block.kv_head);
  }

  void AddTile(Tile tile, Pages pages) {
    const PoolShape& shape = launch_.shape;
    const int rows = item_.block.rows;
    const auto& [keys, values] = layout_.planes;
    HWY_ALIGN float score_storage[kBlockRows * kPageTokens];
    const Scores scores{score_storage};
    const Queries key_queries{q_.data + shape.head_dim - keys.dim};
    WithReader<true>(keys, pages, OverRows<ScoreKeys>{{key_queries, scores}, rows});
    if (shape.latent)
      WithReader<false>(values, pages, OverRows<ScoreValues>{{q_, tile.slots(), scores}, rows});

    float keep[kBlockRows];
    for (int row = 0; row < rows; ++row) {
      const uint64_t visible = item_.VisibleSlots(row, tile, launch_.heads, launch_.batch.mask, call_);
      keep[row] = Level(scores[row], visible, ApplyRule(row, tile, scores[row]), masses_[row]);
    }
    for (int row = 0; row < rows; ++row) Exponentiate(scores[row], masses_[row]);
    WithReader<false>(values, pages, OverRows<AddValues>{{scores, tile.slots(), o_, keep}, rows});
  }

  // Returns the scale that is still to be applied.
  float ApplyRule(int row, Tile tile, float* scores) const {
    const ScoreRule& rule = rules_[row];
    if (rule.cap == 0 && rule.slope == 0) return rule.scale;
    const int32_t query = item_.block.Position(row, launch_.heads) - tile.origin();
    for (int slot = 0; slot < kPageTokens; ++slot) {
      const float score = rule.Scaled(scores[slot]);
      scores[slot] = rule.Biased(rule.cap > 0 ? rule.Capped(score) : score, static_cast<float>(query - slot));
    }
    return 1;
  }

  Launch& launch_;
  const WorkItem& item_;
  const CallIo& call_;
  const PoolLayout layout_ = launch_.shape.layout();
  HWY_ALIGN float q_storage_[kBlockRows * Queries::kStride];
  HWY_ALIGN float o_storage_[kBlockRows * Outputs::kStride];
  const Queries q_{q_storage_};
  const Outputs o_{o_storage_};
  ScoreRule rules_[kBlockRows];
  Mass masses_[kBlockRows];
};

}  // namespace

void AttendItem(Launch& launch, const WorkItem& item) { BlockAttention(launch, item).Run(); }

// `part(i)` gives the mass and the values of each. Returns their mass.
template <class Part>
Mass AddParts(int parts, Part part, std::span<float> sums) {
  Mass mass;
  for (int i = 0; i < parts; ++i) mass.Raise(part(i).first.max);
  for (int i = 0; i < parts; ++i) {
    const auto [part_mass, values] = part(i);
    if (!part_mass.empty())
      AddScaled<DType::kFloat32>(sums, mass.Add(part_mass), reinterpret_cast<const std::byte*>(values));
  }
  return mass;
}

void JoinSplits(const Launch& launch, const Join& join) {
  const size_t dim = launch.shape.value_dim;
  for (int row = 0; row < join.block.rows; ++row) {
    const auto part = [&](int i) {
      const size_t from = join.scratch_row + i * join.block.rows + row;
      return std::pair(launch.scratch_masses[from], &launch.scratch_values[from * dim]);
    };
    HWY_ALIGN float sums[kMaxLatentDim] = {};
    FinishRow(launch, join.block, row, AddParts(join.parts, part, {sums, dim}), sums);
  }
}

void JoinStems(const Cascade& cascade, const CascadeMemory& memory, const JoinedToken& token,
               const CallIo& call) {
  const size_t heads = cascade.stems.query_heads;
  const size_t dim = cascade.token_values / heads;
  for (size_t head = 0; head < heads; ++head) {
    const auto part = [&](int i) {
      const size_t from = cascade.links[token.first_link + i] * heads + head;
      return std::pair(Mass{memory.lse[from], 1}, memory.values + from * dim);
    };
    HWY_ALIGN float sums[kMaxLatentDim] = {};
    Mass mass = AddParts(token.links, part, {sums, dim});
    const size_t index = token.to.token * heads + head;
    // The sink is in the token's own state.
    StoreChannels({sums, dim}, mass.Finish(kEmpty), call.out_dtype,
                  call.out + index * RowBytes(call.out_dtype, static_cast<int64_t>(dim)));
    call.lse[index] = mass.Lse();
  }
}

}  // namespace shardattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardattn::cpu {

HWY_EXPORT(AttendItem);
HWY_EXPORT(JoinSplits);
HWY_EXPORT(JoinStems);

void AttendItem(Launch& launch, const WorkItem& item) { HWY_DYNAMIC_DISPATCH(AttendItem)(launch, item); }

void JoinSplits(const Launch& launch, const Join& join) { HWY_DYNAMIC_DISPATCH(JoinSplits)(launch, join); }

void JoinStems(const Cascade& cascade, const CascadeMemory& memory, const JoinedToken& token,
               const CallIo& call) {
  HWY_DYNAMIC_DISPATCH(JoinStems)(cascade, memory, token, call);
}

}  // namespace shardattn::cpu
#endif
