// A warpgroup's running sums of values, and their way out.
#pragma once

#include "kernels/cuda/hopper/softmax.cuh"

namespace shardattn::cuda::hopper {

// Stores that the compiler can neither take apart nor branch around.
__device__ __forceinline__ void StoreIf(bool wanted, std::byte* to, uint4 words) {
  asm("{.reg .pred p; setp.ne.s32 p, %5, 0; @p st.global.wb.v4.u32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(wanted ? 1 : 0)
      : "memory");
}
__device__ __forceinline__ void StoreIf(bool wanted, std::byte* to, uint2 words) {
  asm("{.reg .pred p; setp.ne.s32 p, %3, 0; @p st.global.wb.v2.u32 [%0], {%1, %2};}" ::"l"(to), "r"(words.x),
      "r"(words.y), "r"(wanted ? 1 : 0)
      : "memory");
}

// Where a warpgroup's sums belong in a block's output.
struct Corner {
  int row;
  int channel;
};

template <int kDim, int kStepTiles>
class Output {
 public:
  __device__ __forceinline__ explicit Output(const AttendParams& params) : params_(params) {}

  __device__ __forceinline__ Sums<kDim>& sums() { return sums_; }

  __device__ __forceinline__ void Rescale(float2 decay) {
    ForEach(sums_, [&](float& sum, int, int which, int) { sum *= which == 0 ? decay.x : decay.y; });
  }

  static __device__ __forceinline__ bool MayPromote(uint32_t step) { return step % kShortPeriod == 0; }

  // Call it before adding each `step` of an item that MayPromote() but the first, once the sums are relative
  // to `levels`.
  //
  // Tensor cores truncate their sums, which would drift over a long context. So every so often, well before
  // that shows in the cache's type, the sums move to a total in memory that is kept with rounded arithmetic.
  __device__ __forceinline__ void Promote(const Levels& levels, int step) {
    if (!MayPromote(step) || (step & (Period() - 1)) != 0) return;
    float4* totals = Totals();
    AddTotal(levels, /*exists=*/step > Period(), [&](int index, float4 total) {
      totals[(index + 1) * kGroupThreads] = total;
      return float4{};
    });
    totals[0] = {levels.rows.x, levels.rows.y, 0, 0};
  }

  // Stores the rows, finished or as a split's part. For int16 rows, `widen` takes the largest magnitude of
  // the warpgroup's part of a row, and that row, and returns the largest of all of it.
  template <class Widen>
  __device__ __forceinline__ void Store(const ItemCursor& cursor, Corner corner, const Levels& levels,
                                        float2 row_sums, Widen widen) {
    if (CeilDiv(cursor.tiles(), kStepTiles) > Period())
      AddTotal(levels, /*exists=*/true, [](int, float4 total) { return total; });

    // Even lanes work out where their first row goes, and odd lanes their second.
    const WorkItem item = cursor.item();
    const int which = SeldomThread() % 2;
    Mass mass{((which == 0 ? levels.rows.x : levels.rows.y) + kLift) * (1 / kLog2E),
              (which == 0 ? row_sums.x : row_sums.y) * kDrop};
    const int row = min(corner.row + GroupRow(which), item.block.rows - 1);
    const bool exists = row == corner.row + GroupRow(which);
    const bool leads = exists && corner.channel == 0 && SeldomThread() % 4 < 2;
    const CallIo& call = params_.calls[item.block.call];
    const int dim = params_.pool.shape.value_dim;
    const bool split = item.scratch_row != WorkItem::kNone;
    const DType dtype = split ? DType::kFloat32 : call.out_dtype;
    const size_t index = split ? item.scratch_row + row : item.block.TensorRow(row, params_.heads);
    const uint32_t row_bytes = OutputRowBytes(dtype, dim);
    Target target{
        (split ? reinterpret_cast<std::byte*>(params_.scratch.values) : call.out) + index * row_bytes,
        exists ? dim - corner.channel : 0, kDrop};
    if (split) {
      if (leads) params_.scratch.masses[index] = mass;
    } else {
      target.factor *= mass.Finish(call.TermsOf(item.block.Head(row, params_.heads)).sink);
      const float lse = mass.Lse();
      if (leads) call.lse[index] = lse;
    }

    if (dtype == DType::kFloat32) return StoreRows<DType::kFloat32>(target, corner.channel);
    if (dtype != DType::kScaledInt16) {
      return Types<DType::kBFloat16, DType::kFloat16>::Choose(
          dtype, [&](auto half) { StoreRows<half>(target, corner.channel); });
    }
    const RowScale scale(
        NanIfInfinite(__uint_as_float(widen(Largest(which), GroupRow(which))) * target.factor));
    if (leads) *reinterpret_cast<float2*>(target.to + dim * sizeof(int16_t)) = {scale.decode, 0};
    target.factor *= scale.encode;
    StoreRows<DType::kScaledInt16>(target, corner.channel);
  }

 private:
  static constexpr float kDrop = 1.0F / (1 << static_cast<int>(kLift));
  static constexpr uint32_t kShortPeriod = 128 / kStepTiles;

  // Where a row goes, and what its sums are multiplied by.
  struct Target {
    std::byte* to;
    int channels;
    float factor;
  };

  // In steps.
  __device__ __forceinline__ int Period() const {
    return (params_.pool.shape.dtype == DType::kFloat16 ? 1 : 8) * kShortPeriod;
  }

  // The lane's levels and then its eighths, kGroupThreads apart. Warpgroup 0 is the producer.
  __device__ __forceinline__ float4* Totals() const {
    const uint32_t thread = SeldomThread();
    return reinterpret_cast<float4*>(params_.scratch.totals + blockIdx.x * kTotalsPerWorker) +
           ((thread / kGroupThreads - 1) * (kDim / 8 + 1) * kGroupThreads + thread % kGroupThreads);
  }

  // Replaces each eighth's sums with keep(eighth, their sum with the total).
  template <class Keep>
  __device__ __forceinline__ void AddTotal(const Levels& levels, bool exists, Keep keep) {
    const float4* totals = Totals();
    const auto read = [&](int index) { return exists ? totals[index * kGroupThreads] : float4{}; };
    const float2 decay = exists ? Levels{{read(0).x, read(0).y}}.RaiseTo(levels.rows) : float2{};
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      auto& [first, second] = sums_[i];
      const float4 total = read(i + 1);
      const float4 kept = keep(i, {fmaf(total.x, decay.x, first[0]), fmaf(total.y, decay.x, first[1]),
                                   fmaf(total.z, decay.y, second[0]), fmaf(total.w, decay.y, second[1])});
      first[0] = kept.x, first[1] = kept.y, second[0] = kept.z, second[1] = kept.w;
      KeepOrder();  // Or more is loaded at once than there are registers for.
    }
  }

  // The bits of the largest magnitude in one of the lane's rows.
  __device__ __forceinline__ uint32_t Largest(int which) const {
    uint32_t rows[2] = {};
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) {
      const float (&pair)[2] = sums_[i / 2][i % 2];
      rows[i % 2] = __vimax3_u32(rows[i % 2], MagnitudeBits(pair[0]), MagnitudeBits(pair[1]));
    }
    const uint32_t largest =
        max(which == 0 ? rows[0] : rows[1], __shfl_xor_sync(kAllLanes, which == 0 ? rows[1] : rows[0], 1));
    return max(largest, __shfl_xor_sync(kAllLanes, largest, 2));
  }

  template <DType kDType>
  __device__ __forceinline__ void StoreRows(const Target& own, int first_channel) const {
    const uint32_t lane = SeldomThread() % kWarpLanes;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const auto theirs = [&](auto value) { return __shfl_sync(kAllLanes, value, which, 2); };
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      auto* to = reinterpret_cast<std::byte*>(theirs(reinterpret_cast<uintptr_t>(own.to)));
      const Target target{to + CodeBytes(kDType, first_channel), theirs(own.channels), theirs(own.factor)};
#pragma unroll
      for (int first = 0; first < kDim / 8; first += 4) StoreRun<kDType>(target, which, first, lane);
    }
  }

  // Four eighths of a row, from `first` on. Its lanes trade pairs until each has a run as long as the row's
  // alignment allows, so that together they write whole sectors.
  template <DType kDType>
  __device__ __forceinline__ void StoreRun(const Target& target, int which, int first, uint32_t lane) const {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float low = sums_[first + i][which][0] * target.factor;
      const float high = sums_[first + i][which][1] * target.factor;
      if constexpr (kDType == DType::kFloat32) {
        const uint2 words{__float_as_uint(NanIfInfinite(low)), __float_as_uint(NanIfInfinite(high))};
        StoreIf(8 * (first + i) < target.channels, target.to + lane % 4 * 8 + (first + i) * 32, words);
      } else if constexpr (kDType == DType::kScaledInt16) {
        pairs[i] = PackCodes(sums_[first + i][which][0], sums_[first + i][which][1], target.factor);
      } else {
        pairs[i] = PackPair<kDType>(NanIfInfinite(low), NanIfInfinite(high));
      }
    }
    const auto trade = [&](uint32_t& low, uint32_t& high, int bit) {
      const bool upper = (lane & bit) != 0;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
      low = upper ? received : low;
      high = upper ? high : received;
    };
    if constexpr (kDType == DType::kScaledInt16) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        trade(pairs[i], pairs[i + 1], 1);
        StoreIf(8 * (first + i) < target.channels - static_cast<int>(lane % 2 * 8),
                target.to + (lane % 2 * 16 + lane % 4 / 2 * 8) + (first + i) * 16,
                uint2{pairs[i], pairs[i + 1]});
      }
    } else if constexpr (kDType != DType::kFloat32) {
      trade(pairs[0], pairs[1], 1), trade(pairs[2], pairs[3], 1);
      trade(pairs[0], pairs[2], 2), trade(pairs[1], pairs[3], 2);
      StoreIf(8 * first < target.channels - static_cast<int>(lane % 4 * 8),
              target.to + lane % 4 * 16 + first * 16, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    }
  }

  const AttendParams& params_;
  Sums<kDim> sums_ = {};
};

}  // namespace shardattn::cuda::hopper
