// Brings an fp8 latent into shared memory as its bare codes, in 16 bits. There is no room to stage them, so
// they pass through the expander's registers.
#pragma once

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/hopper/latent_runs.cuh"

namespace shardattn::cuda::hopper {

template <DType kOperand>
__device__ __forceinline__ uint2 WidenFourCodes(uint32_t word) {
  if constexpr (kOperand == DType::kFloat16)
    return UnpackCodes<DType::kScaledFloat8, Pairing::kLowBytes>(word);
  // Two codes, sign-extended and moved to bfloat16's fields, are their values times 2^-120.
  const auto widen = [&](uint32_t selector) {
    uint32_t pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(selector));
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair << 4 & 0x87F087F0), "r"(0x7B807B80));
    return pair;
  };
  return {widen(0x9180), widen(0xB3A2)};
}

__device__ __forceinline__ uint4 LoadOrZero(const std::byte* from, bool read) {
  uint4 words = {};
  asm volatile("{.reg .pred p; setp.ne.s32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "l"(from), "r"(read ? 1 : 0)
               : "memory");
  return words;
}

// A step's scales. Those chosen for bfloat16 input are bfloat16 values, so a power of two times one needs no
// rounding. They can then be gains, which spares the softmax their logarithms.
struct LatentScales {
  template <DType kOperand>
  __device__ __forceinline__ void Write(float scale) {
    const bool exact = kOperand == DType::kBFloat16 &&
                       __all_sync(kAllLanes, (__float_as_uint(scale) << 16 == 0) & (scale > 0));
    factors.Write(GroupWarp() * kWarpTokens + Lane() % kWarpTokens, scale);
    if (exact && Lane() == 0) factors.quarters[GroupWarp()] = kGains;
  }

  __device__ __forceinline__ bool AreGains() const {
    const int4 all = reinterpret_cast<const int4&>(factors.quarters);
    return (all.x & all.y & all.z & all.w) < 0;
  }
  __device__ __forceinline__ float Common() const { return AreGains() ? 1 : factors.Common(); }
  __device__ __forceinline__ float Of(int eighth, int column) const { return factors.Of(eighth, column); }
  __device__ __forceinline__ float Gain(int eighth, int column) const {
    return AreGains() ? Of(eighth, column) : 1;
  }

  static constexpr float kGains = -1;  // No other quarter is negative.
  Factors<1> factors;
};

// Four lanes work on a token. Their registers hold half a tile, of `kPanels`, and each is asked for its next
// codes as soon as it has been converted.
template <DType kOperand, int kPanels>
class LatentExpander {
 public:
  __device__ __forceinline__ LatentExpander(const Plane& plane, const TokenRun& first) : plane_(plane) {
    MoveTo(first);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) Load(i);
  }

  // The loads that follow are of the first half of `run`.
  __device__ __forceinline__ void MoveTo(const TokenRun& run) {
    const int lane = SeldomThread() % kWarpLanes;
    from_ = run.head + (plane_.codes + (run.first_slot + lane / 4) * plane_.row_bytes + lane % 4 * 16);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      channels_[pass] = pass * kPassTokens + lane / 4 < run.count ? plane_.dim - lane % 4 * 16 : 0;
    const auto* scales = reinterpret_cast<const float*>(run.head + plane_.scales) + run.first_slot;
    scale_ = lane % kWarpTokens < run.count ? __ldg(scales + lane % kWarpTokens) : 1;
  }

  __device__ __forceinline__ void MoveToSecondHalf() {
    from_ += kPanels * kPanelChannels;
    for (int& channels : channels_) channels -= kPanels * kPanelChannels;
  }

  // That of the warp's token Lane() % kWarpTokens.
  __device__ __forceinline__ float scale() const { return scale_; }

  __device__ __forceinline__ void Convert(const std::byte* operand) {
    const uint32_t thread = SeldomThread() % kGroupThreads;
    const uint32_t first =
        SharedAddress(operand) +
        ChunkOffset(kPageTokens, thread / kWarpLanes * kWarpTokens + thread % kWarpLanes / 4, thread % 4 * 2);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint4 codes = codes_[i];
      const uint2 pairs[] = {WidenFourCodes<kOperand>(codes.x), WidenFourCodes<kOperand>(codes.y),
                             WidenFourCodes<kOperand>(codes.z), WidenFourCodes<kOperand>(codes.w)};
      const uint32_t offset = (i % kPanels * kPageTokens + i / kPanels * kPassTokens) * kPanelRowBytes;
      SharedAt<uint4>(first + offset) = {pairs[0].x, pairs[0].y, pairs[1].x, pairs[1].y};
      SharedAt<uint4>((first ^ 16) + offset) = {pairs[2].x, pairs[2].y, pairs[3].x, pairs[3].y};
      Load(i);
      if (i % 2 == 1) KeepOrder();  // Or the loads start before there are registers for them.
    }
  }

 private:
  static constexpr int kPassTokens = kWarpLanes / 4;
  static constexpr int kPasses = kWarpTokens / kPassTokens;
  static constexpr int kChunks = kPasses * kPanels;

  __device__ __forceinline__ void Load(int index) {
    const int channel = index % kPanels * kPanelChannels;
    codes_[index] = LoadOrZero(from_ + (index / kPanels * kPassTokens * plane_.row_bytes) + channel,
                               channel < channels_[index / kPanels]);
  }

  const Plane& plane_;
  const std::byte* from_;
  int channels_[kPasses];  // That exist, from the lane's first on.
  float scale_;
  uint4 codes_[kChunks];
};

}  // namespace shardattn::cuda::hopper
