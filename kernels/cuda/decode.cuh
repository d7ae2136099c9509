// Paged attention on mma.sync. docs/kernels.md has its roofline and schedule.
//
// Both products are transposed, Sᵀ = K·Qᵀ and Oᵀ = Vᵀ·Pᵀ, so that the cache is the large operand and as few
// as eight query rows fill the small one. Lane l therefore holds rows 2(l % 4) and 2(l % 4) + 1 of each
// octet, at token or channel l / 4 of every eight.
#pragma once

#include "kernels/cuda/decode_config.cuh"
#include "kernels/cuda/decode_ring.cuh"
#include "kernels/cuda/rows.cuh"

namespace shardattn::cuda {

// One warp's share of one work item.
template <class Config>
class WarpAttention {
 public:
  __device__ __forceinline__ WarpAttention(const AttendParams& params, const RowBlock& block,
                                           uint32_t queries)
      : mask_(params.mask), scale_(params.calls[block.call].scale * kLog2E) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int first_row = (row_warp() * kOctets + octet) * 8;
#pragma unroll
      for (int depth = 0; depth < kDepths; depth += 2) {
        const Matrices q =
            LoadMatrices(queries + Config::ChunkOffset(first_row + lane() % 8, 2 * depth + lane() / 8));
#pragma unroll
        for (int i = 0; i < 4; ++i) q_[octet][depth + i / 2][i % 2] = q.pairs[i];
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        rows_[octet][row].position = block.Position(first_row + lane() % 4 * 2 + row, params.heads);
      }
    }
  }

  // Turns a tile's keys into probabilities, relative to each row's highest score among them. Relative to
  // the running maximum, those of a long context would lose bits when rounded to 16, or round to zero.
  __device__ __forceinline__ void Score(uint32_t keys, Tile tile) {
    float scores[kOctets][kSteps][2][2] = {};
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Matrices k =
            LoadMatrices(keys + Config::ChunkOffset(FirstSlot(step) + lane() % 16, 2 * depth + lane() / 16));
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet)
          MultiplyAdd<kDType>(scores[octet][step], k, q_[octet][depth]);
      }
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      Softmax<0>(scores[octet], rows_[octet][0], tile);
      Softmax<1>(scores[octet], rows_[octet][1], tile);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float (&p)[2] = scores[octet][step][half];
          p_[octet][step][half] = TransposeMatrix(PackPair<kDType>(p[0], p[1]));
        }
      }
    }
  }

  // Adds the tile's values. Tensor cores truncate their sums, which would drift over a long context, so they
  // sum one tile from zero and the running total is kept with rounded arithmetic.
  __device__ __forceinline__ void Accumulate(uint32_t values) {
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
      float sums[kOctets][2][2] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t slot = FirstSlot(step) + lane() / 16 * 8 + lane() % 8;
        const Matrices v =
            LoadMatricesTransposed(values + Config::ChunkOffset(slot, 2 * depth + lane() / 8 % 2));
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) MultiplyAdd<kDType>(sums[octet], v, p_[octet][step]);
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& o = o_[octet][depth][i / 2][i % 2];
          const Row& row = rows_[octet][i % 2];
          o = fmaf(sums[octet][i / 2][i % 2], row.weight, o * row.decay);
        }
      }
    }
  }

  // Writes one octet's states to row 8 · warp + r of `values`, with channels placed by Swizzle(), and
  // `masses`.
  __device__ __forceinline__ void Export(int octet, float* values, Mass* masses) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t place = warp() * 8 + lane() % 4 * 2 + row;
      const float sum = ReduceLanes<4>(rows_[octet][row].sum, Sum());
      if (lane() < 4) masses[place] = {rows_[octet][row].max * (1 / kLog2E), sum};
#pragma unroll
      for (int eighth = 0; eighth < 2 * kDepths; ++eighth) {
        values[Swizzle(place, eighth * 8 + lane() / 4)] = o_[octet][eighth / 2][eighth % 2][row];
      }
    }
  }

  static __device__ __forceinline__ uint32_t Swizzle(uint32_t place, uint32_t channel) {
    return place * Config::kDim + (channel ^ (place % 8 / 2 * 8));
  }

 private:
  static constexpr DType kDType = Config::kDType;
  static constexpr int kOctets = Config::kOctets;
  static constexpr int kSteps = Config::kSteps;
  static constexpr int kDepths = Config::kDim / 16;
  static constexpr float kLog2E = 1.4426950408889634F;

  struct Row {
    int position;
    float max = kEmpty;  // In units of log2.
    float sum = 0;       // Of this lane's tokens.
    float decay;         // These two bring the earlier values, and the latest tile's, to the scale of `max`.
    float weight;
  };

  static __device__ __forceinline__ uint32_t lane() { return threadIdx.x % kWarpLanes; }
  static __device__ __forceinline__ uint32_t warp() { return threadIdx.x / kWarpLanes; }
  static __device__ __forceinline__ uint32_t row_warp() { return warp() % Config::kRowWarps; }
  static __device__ __forceinline__ uint32_t FirstSlot(uint32_t step) {
    return (warp() / Config::kRowWarps * kSteps + step) * 16;
  }

  template <int kRow>
  __device__ __forceinline__ void Softmax(float (&scores)[kSteps][2][2], Row& row, Tile tile) const {
    const PositionRange slots = tile.slots(mask_.Visible(row.position));
    const uint32_t skipped = FirstSlot(0) + lane() / 4 - slots.begin;
    const unsigned visible = max(slots.size(), 0);
    float highest = kEmpty;
#pragma unroll
    for (int eighth = 0; eighth < 2 * kSteps; ++eighth) {
      float& score = scores[eighth / 2][eighth % 2][kRow];
      score = skipped + eighth * 8 < visible ? NanIfInfinite(score * scale_) : kEmpty;
      highest = fmaxf(highest, score);
    }
    highest = ReduceLanes<4>(highest, Max());
    // Subtracting -inf from itself would give NaN.
    const auto or_zero = [](float score) { return score == kEmpty ? 0 : score; };
    const float running_max = fmaxf(row.max, highest);
    row.decay = Exp2(row.max - or_zero(running_max));
    row.weight = Exp2(highest - or_zero(running_max));
    row.max = running_max;
    float sum = 0;
#pragma unroll
    for (int eighth = 0; eighth < 2 * kSteps; ++eighth) {
      float& score = scores[eighth / 2][eighth % 2][kRow];
      score = Exp2(score - or_zero(highest));
      sum += score;
    }
    row.sum = fmaf(sum, row.weight, row.sum * row.decay);
  }

  const Mask mask_;
  const float scale_;
  Row rows_[kOctets][2];
  uint32_t q_[kOctets][kDepths][2];
  uint32_t p_[kOctets][kSteps][2];
  float o_[kOctets][kDepths][2][2] = {};
};

// Joins the states of the warps that shared an item's tokens, and stores them, finished or as a split's part.
// `exchange` is the slot in use, which has room for one octet of every warp.
template <class Config>
__device__ __forceinline__ void StoreItem(const AttendParams& params, const WorkItem& item,
                                          const WarpAttention<Config>& attention, float* exchange) {
  constexpr int kWidth = LaneChannels(Config::kDim);
  __shared__ float2 mass_storage[Config::kWarps * 8];
  Mass* masses = reinterpret_cast<Mass*>(mass_storage);
  const int dim = params.shape.value_dim;
  const int channel = threadIdx.x % kWarpLanes * kWidth;

#pragma unroll
  for (int octet = 0; octet < Config::kOctets; ++octet) {
    __syncthreads();
    attention.Export(octet, exchange, masses);
    __syncthreads();
#pragma unroll 1
    for (int place = threadIdx.x / kWarpLanes; place < Config::kRowWarps * 8; place += Config::kWarps) {
      const int row = (place / 8 * Config::kOctets + octet) * 8 + place % 8;
      if (row >= item.block.rows) break;
      State<kWidth> parts[Config::kTokenWarps];
#pragma unroll
      for (int part = 0; part < Config::kTokenWarps; ++part) {
        const int from = part * Config::kRowWarps * 8 + place;
        parts[part] =
            LoadState<kWidth>(masses[from], exchange + attention.Swizzle(from, channel), channel < dim);
      }
      State<kWidth> state{};
      state.Add(parts);
      if (item.scratch_row == WorkItem::kNone) {
        FinishRow(state, params.calls[item.block.call], item.block.TensorRow(row, params.heads), dim);
      } else if (channel < dim) {
        const int scratch_row = item.scratch_row + row;
        StoreChannels(DType::kFloat32,
                      reinterpret_cast<std::byte*>(params.scratch.values + scratch_row * dim), channel,
                      state.values);
        if (channel == 0) params.scratch.masses[scratch_row] = state.mass;
      }
    }
  }
}

template <class Config>
__global__ void __launch_bounds__(kDecodeThreads, 1) Decode(const __grid_constant__ AttendParams params) {
  extern __shared__ __align__(128) std::byte ring_memory[];
  const auto ring_address = static_cast<uint32_t>(__cvta_generic_to_shared(ring_memory));

  __shared__ typename Ring<Config>::Labels labels;
  Ring<Config> ring(params, ring_address, labels);
  while (true) {
    uint32_t slot = ring.Next();
    const WorkItem item = ring.item();
    WarpAttention<Config> attention(params, item.block, slot);
#pragma unroll 1
    for (int index = 0; index < item.tiles; ++index) {
      slot = ring.Next();
      attention.Score(slot, ring.tile());
      slot = ring.Next();
      attention.Accumulate(slot);
    }
    StoreItem(params, item, attention, reinterpret_cast<float*>(ring_memory + (slot - ring_address)));
    if (item.next == WorkItem::kNone) return;
  }
}

template <DType kDType, int kDim, int kBlockRows>
DecodeKernel Describe() {
  using Config = DecodeConfig<kDType, kDim, kBlockRows>;
  return {Decode<Config>, kBlockRows, Config::kSharedBytes};
}

template <DType kDType, int kDim>
DecodeKernel FindDecodeKernel(int variant) {
  const DecodeKernel kernels[kDecodeVariants] = {Describe<kDType, kDim, 8>(), Describe<kDType, kDim, 16>(),
                                                 Describe<kDType, kDim, 32>(),
                                                 Describe<kDType, kDim, kMaxBlockRows>()};
  return kernels[variant];
}

template <DType kDType>
DecodeKernel FindDecodeKernel(int dim, int variant) {
  if (dim <= 64) return FindDecodeKernel<kDType, 64>(variant);
  if (dim <= 128) return FindDecodeKernel<kDType, 128>(variant);
  return FindDecodeKernel<kDType, 256>(variant);
}

}  // namespace shardattn::cuda
