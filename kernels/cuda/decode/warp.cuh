// One warp's share of one work item.
//
// Both products are transposed, Sᵀ = K·Qᵀ and Oᵀ = Vᵀ·Pᵀ, so that the cache is the large operand and as few
// as eight query rows fill the small one. Lane l therefore holds rows 2(l % 4) and 2(l % 4) + 1 of each
// octet, at token or channel l / 4 of every eight.
//
// Codes enter the tensor cores as they are. The scales of keys multiply the fp32 sums, and those of values
// the probabilities, so no stored value is ever rounded.
#pragma once

#include "kernels/cuda/decode/operands.cuh"

namespace shardattn::cuda::decode {

template <class Config>
class WarpAttention {
 public:
  // `shared.current` may still be on its way.
  __device__ __forceinline__ WarpAttention(const AttendParams& params, const typename Config::Shared& shared)
      : params_(params), current_(shared.current), shared_(shared) {}

  // Starts every step, also one in which the warp has no tile, so that no register is kept across steps.
  __device__ __forceinline__ void Clear() {
    ForEachScore([&](float& score, int octet, int eighth, int) {
      score = 0;
      if constexpr (Config::kValuePanels > 1) p_[octet][eighth] = 0;
    });
  }

  // For each tile come Score() for the panels of its keys, in order, then Weigh(), then Accumulate()
  // likewise.
  template <DType kDType>
  __device__ __forceinline__ void Score(int panel, uint32_t slot) {
    const PanelReader<Config, kDType> keys(slot);
#pragma unroll(kOctets > 2 && kGroups > 2 ? 1 : kBlocks)
    for (int block = 0; block < (panel == Config::kValuePanels ? kMaxRopeDim / kBlockValues : kBlocks);
         ++block) {
      Matrices q[kOctets];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const uint32_t row = Config::FirstRow() + Lane() % 8;
        q[octet] =
            LoadMatrices<false>(SharedAddress(current_.queries[panel]) + octet * 8 * Config::kPanelDim * 2 +
                                Config::template ChunkOffset<DType::kFloat16>(row, 4 * block + Lane() / 8));
      }
      Matrices scales;
      float4 offsets[kOctets] = {};
      if constexpr (IsBlocks(kDType)) scales = keys.KeyScales(block);
      if constexpr (IsBlocks(kDType) && Config::kOffsetKeys) {
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet)
          offsets[octet] =
              reinterpret_cast<const float4&>(current_.offsets[panel * kBlocks + block][RowOf(octet, 0) / 2]);
      }
      // A group's sums are scaled while the next group's are being computed.
      float sums[kGroups][kOctets][2][2];
#pragma unroll
      for (int group = 0; group <= kGroups; ++group) {
        if (group < kGroups) {
          Matrices k[2];
          keys.template Load<false>(group, block, k);
#pragma unroll
          for (int i = 0; i < 2 * kOctets; ++i) {
            const int half = i / kOctets;
            const int octet = i % kOctets;
            float (&sum)[2][2] = IsBlocks(kDType) ? sums[group][octet] : scores_[octet][group];
            if (IsBlocks(kDType) && half == 0) reinterpret_cast<float4&>(sum) = offsets[octet];
            MultiplyAdd<OperandType(kDType)>(sum, k[half],
                                             {q[octet].pairs[2 * half], q[octet].pairs[2 * half + 1]});
          }
        }
        if (!IsBlocks(kDType) || group == 0) continue;
        const float2 scale = WidenPair(DType::kFloat16, scales.pairs[group - 1]);
#pragma unroll
        for (int i = 0; i < 4 * kOctets; ++i)
          scores_[i / 4][group - 1][i / 2 % 2][i % 2] +=
              sums[group - 1][i / 4][i / 2 % 2][i % 2] * (i % 4 < 2 ? scale.x : scale.y);
      }
    }
    if (kDType != DType::kScaledFloat8 || panel != Config::kValuePanels - 1) return;
    ForEachScore([&](float& score, int octet, int eighth, int row) {
      score *= keys.TokenScale(eighth) * (Config::kLatent ? current_.latent_factors[RowOf(octet, row)] : 1);
    });
  }

  // Turns the scores into probabilities, relative to each row's highest among them. Relative to the running
  // maximum, those of a long context would lose bits when rounded to 16, or round to zero.
  // `slot` is the first panel of the values.
  __device__ __forceinline__ void Weigh(Tile tile, uint32_t slot) {
    const bool checked = ApplyRules(tile);
    // An fp8 value's scale joins its score, so that probability times scale is what has to fit 16 bits.
    const DType dtype = Config::Types::Known(params_.pool.shape.value_dtype);
    float shares[2 * kGroups];  // Of a weight in the softmax's denominator.
#pragma unroll
    for (float& share : shares) share = 1;
    if (Config::Types::Has(DType::kScaledFloat8) && dtype == DType::kScaledFloat8) {
      const PanelReader<Config, DType::kScaledFloat8> values(slot);
      ForEachScore([&](float& score, int, int eighth, int) {
        const bool held = tile.slots().Contains(SlotOf(eighth));
        const float scale = held ? values.TokenScale(eighth) : 1;
        shares[eighth] = __fdividef(1, scale);
        score += __log2f(scale);
      });
    }
    float decays[kOctets][2];
    bool raised = false;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      decays[octet][0] = Softmax<0>(scores_[octet], shares, checked, rows_[octet][0]);
      decays[octet][1] = Softmax<1>(scores_[octet], shares, checked, rows_[octet][1]);
      raised |= decays[octet][0] != 1 || decays[octet][1] != 1;
#pragma unroll
      for (int eighth = 0; eighth < 2 * kGroups; ++eighth) {
        const float (&p)[2] = scores_[octet][eighth / 2][eighth % 2];
        const bool brain = Config::Types::Has(DType::kBFloat16) && dtype == DType::kBFloat16;
        p_[octet][eighth] = TransposeMatrix(PackPair(brain ? DType::kBFloat16 : DType::kFloat16, p[0], p[1]));
      }
    }
    if (!__any_sync(kAllLanes, raised)) return;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
      for (float (&o)[2] : o_[octet]) o[0] *= decays[octet][0], o[1] *= decays[octet][1];
    }
  }

  // Tensor cores truncate their sums, which would drift over a long context, so they sum one tile from zero
  // and the running total is kept with rounded arithmetic.
  template <DType kDType>
  __device__ __forceinline__ void Accumulate(int panel, Tile tile, uint32_t slot) {
    const PanelReader<Config, kDType> values(slot);
    const uint32_t lifted = SharedAddress(shared_.lifted_scales[SeldomThread() / kWarpLanes]);
    float drop = 1;
    if constexpr (IsBlocks(kDType)) drop = values.LiftScales(tile, lifted);

#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if constexpr (kOctets * Config::kValuePanels > 2)
        KeepOrder();  // Or more is loaded ahead than there are registers for.
      float sums[kOctets][2][2][2] = {};
      Matrices scales;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        Matrices v[2];
        values.template Load<true>(group, block, v);
        if constexpr (IsBlocks(kDType)) {
          if (group % 2 == 0) scales = values.ValueScales(lifted, block, 2 * group);
        }
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          uint32_t p[2];
#pragma unroll
          for (int eighth = 2 * group; eighth < 2 * group + 2; ++eighth) {
            p[eighth % 2] = p_[octet][eighth];
            if constexpr (IsBlocks(kDType))
              p[eighth % 2] = MultiplyPairs(p[eighth % 2], scales.pairs[eighth % 4]);
          }
          MultiplyAdd<OperandType(kDType)>(sums[octet][0], v[0], p);
          MultiplyAdd<OperandType(kDType)>(sums[octet][1], v[1], p);
        }
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& o = o_[octet][(panel * kBlocks + block) * 4 + i / 2][i % 2];
          o = fmaf(sums[octet][i / 4][i / 2 % 2][i % 2], rows_[octet][i % 2].weight * drop, o);
        }
      }
    }
  }

  // Writes the states of kExchangeRows of an octet's rows, from `first` on, to the warp's part of `values`
  // and `masses`.
  __device__ __forceinline__ void Export(int octet, int first, float* values, Mass* masses) const {
    const bool coded = !IsHalf(Config::Types::Known(params_.pool.shape.value_dtype));
    const uint32_t thread = SeldomThread();
    const uint32_t index = thread % 4 * 2 - first;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = ReduceLanes<4>(rows_[octet][row].sum, Sum());
      if (index >= Config::kExchangeRows) continue;
      const uint32_t place = thread / kWarpLanes * Config::kExchangeRows + index + row;
      if (Lane() < 4) masses[place] = {rows_[octet][row].max * (1 / kLog2E), sum};
      float* channels = values + place * Config::kExchangeStride + thread % kWarpLanes / 4 * (coded ? 2 : 1);
#pragma unroll
      for (int eighth = 0; eighth < Config::kValueDim / 8; ++eighth)
        channels[eighth / 2 * 16 + eighth % 2 * (coded ? 1 : 8)] = o_[octet][eighth][row];
    }
  }

 private:
  static constexpr int kOctets = Config::kOctets;
  static constexpr int kGroups = Config::kGroups;
  static constexpr int kBlocks = Config::kPanelDim / kBlockValues;

  struct Row {
    float max = kEmpty;  // In units of log2.
    float sum = 0;       // Of this lane's tokens.
    float weight;        // Brings the latest tile's values to the scale of `max`.
  };

  static __device__ __forceinline__ int RowOf(int octet, int row) {
    return Config::FirstRow() + octet * 8 + Lane() % 4 * 2 + row;
  }
  static __device__ __forceinline__ int SlotOf(int eighth) {
    return Config::FirstSlot() + eighth * 8 + Lane() / 4;
  }

  // Calls visit(score, octet, eighth of the tokens, which of the lane's two rows).
  template <class Visit>
  __device__ __forceinline__ void ForEachScore(Visit visit) {
#pragma unroll
    for (int i = 0; i < kOctets * kGroups * 4; ++i) {
      const int octet = i / (kGroups * 4);
      const int eighth = i / 2 % (kGroups * 2);
      visit(scores_[octet][eighth / 2][eighth % 2][i % 2], octet, eighth, i % 2);
    }
  }

  // Returns whether it has turned overflows into NaN. A product of codes is finite, so without a mask or a
  // rule it is enough to look at each row's highest score.
  __device__ __forceinline__ bool ApplyRules(Tile tile) {
    const auto rule = [&](int octet, int row) -> const ScoreRule& {
      return current_.rules[RowOf(octet, row)];
    };
    const bool masked = tile.size() < kPageTokens || !current_.unmasked.Contains(tile.positions());
    ForEachScore([&](float& score, int octet, int, int row) { score *= rule(octet, row).scale; });
    if (!IsHalf(Config::Types::kWidest) && !masked && current_.modified == 0) return false;
    ForEachScore([](float& score, int, int, int) { score = NanIfInfinite(score); });
    const WorkItem& item = current_.item;
    if (current_.modified != 0) {
      if (params_.calls[item.block.call].softcap > 0)
        ForEachScore([&](float& score, int octet, int, int row) { score = rule(octet, row).Capped(score); });
      ForEachScore([&](float& score, int octet, int eighth, int row) {
        const int distance =
            item.block.Position(RowOf(octet, row), params_.heads) - tile.origin() - SlotOf(eighth);
        score = rule(octet, row).Biased(score, static_cast<float>(distance));
      });
    }
    if (!masked) return true;

    // Lane r works out what the warp's row r sees.
    const int own_row =
        min(static_cast<int>(Config::FirstRow() + SeldomThread() % kWarpLanes % (8 * kOctets)),
            item.block.rows - 1);
    const uint64_t own =
        item.VisibleSlots(own_row, tile, params_.heads, params_.mask, params_.calls[item.block.call]);
    uint64_t seen[kOctets][2];
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i)
      seen[i / 2][i % 2] = __shfl_sync(kAllLanes, own, RowOf(i / 2, i % 2) - Config::FirstRow()) >> SlotOf(0);
    ForEachScore([&](float& score, int octet, int eighth, int row) {
      if ((seen[octet][row] >> 8 * eighth & 1) == 0) score = kEmpty;
    });
    return true;
  }

  // Returns the factor for the row's earlier values.
  template <int kRow>
  static __device__ __forceinline__ float Softmax(float (&scores)[kGroups][2][2],
                                                  const float (&shares)[2 * kGroups], bool checked,
                                                  Row& row) {
    float highest = scores[0][0][kRow];
#pragma unroll
    for (int eighth = 1; eighth < 2 * kGroups; ++eighth)
      highest = fmaxf(highest, scores[eighth / 2][eighth % 2][kRow]);
    highest = ReduceLanes<4>(highest, Max());
    const float running_max = fmaxf(row.max, highest);
    const float decay = Exp2(row.max - ZeroIfEmpty(running_max));
    row.weight = Exp2(highest - ZeroIfEmpty(running_max));
    row.max = running_max;
    const float base = checked ? ZeroIfEmpty(highest) : highest;
    float sum = 0;
#pragma unroll
    for (int eighth = 0; eighth < 2 * kGroups; ++eighth) {
      float& score = scores[eighth / 2][eighth % 2][kRow];
      score = Exp2(score - base);
      sum = fmaf(score, shares[eighth], sum);
    }
    row.sum = fmaf(sum, row.weight, row.sum * decay);
    return decay;
  }

  const AttendParams& params_;
  const typename Config::Current& current_;
  const typename Config::Shared& shared_;
  Row rows_[kOctets][2];
  float scores_[kOctets][kGroups][2][2];
  uint32_t p_[kOctets][2 * kGroups];
  float o_[kOctets][Config::kValueDim / 8][2] = {};
};

}  // namespace shardattn::cuda::decode
