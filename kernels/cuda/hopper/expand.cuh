// wgmma takes its right operand from shared memory in 16 bits, so the producer's warps expand compressed
// planes to float16 on their way there. Each warp copies and converts its own quarter of a step's tokens.
//
// As much of a token's scale is multiplied in as float16 can take, which rounds by an eighth of what bfloat16
// would. The rest is its factor, which the consumers apply in fp32. That is nearly always the same for all
// tokens, and then costs them nothing.
#pragma once

#include <numeric>

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/hopper/steps.cuh"

namespace shardattn::cuda::hopper {

// The room for a step's codes, between their copy and their conversion.
template <int kDim, int kStepTiles>
constexpr int kRawBytes = CeilDiv(kDim, kPanelRowBytes) * kStepTiles * kPageTokens * kPanelRowBytes;

// For one plane of `kDim` channels. A lane works on one token, and on every kSplit-th of its blocks.
template <class PlaneTypes, int kDim, int kStepTiles>
class Expander {
 public:
  static constexpr int kTokens = kStepTiles * kPageTokens;
  static constexpr int kWarpTokens = kTokens / kGroupWarps;
  static constexpr int kSplit = kWarpLanes / kWarpTokens;
  static constexpr int kBlocks = kDim / kBlockValues / kSplit;
  static constexpr int kRawPanels = CeilDiv(kDim, kPanelRowBytes);

  // A token's scales: first as stored, and after Split() as pairs of what to multiply its codes by.
  struct Scales {
    uint32_t blocks[kBlocks];
  };

  __device__ __forceinline__ Expander(const Plane& plane, const std::byte* raw)
      : plane_(plane), raw_(SharedAddress(raw)) {}

  __device__ __forceinline__ DType dtype() const { return PlaneTypes::Known(plane_.dtype); }

  __device__ __forceinline__ void LoadScales(const TokenRun& run, Scales& scales) const {
    const bool held = Token() < run.count;
    const std::byte* from = run.head + plane_.scales;
    const int slot = run.first_slot + Token();
#pragma unroll
    for (uint32_t& scale : scales.blocks) scale = 0;
    if (dtype() == DType::kScaledFloat8) {
      if (held) scales.blocks[0] = __ldg(reinterpret_cast<const uint32_t*>(from) + slot);
    } else if (IsBlocks(dtype())) {
      const uint16_t* own = reinterpret_cast<const uint16_t*>(from) + (Block(0) * kPageTokens + slot);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        if (held && Block(i) * kBlockValues < plane_.dim)
          scales.blocks[i] = __ldg(own + i * kSplit * kPageTokens);
      }
    }
  }

  // Writes the factors of the warp's tokens, and returns what to multiply their codes by. With `whole`, the
  // codes are not expanded, so the factor is all of the scale.
  __device__ __forceinline__ Scales Split(const Scales& stored, Factors<kStepTiles>& factors,
                                          bool whole = false) const {
    Scales multipliers;
    float factor = 1;
    if (dtype() == DType::kScaledFloat8) {
      const float scale = __uint_as_float(stored.blocks[0]);
      const uint32_t narrow = PackPair<DType::kFloat16>(scale, scale);
      const bool fits =
          !whole && WidenPair(DType::kFloat16, narrow).x == scale && scale >= 0x1p-17F && scale <= 128;
      factor = fits ? 1 : scale;
#pragma unroll
      for (uint32_t& pair : multipliers.blocks) pair = fits ? narrow : kOnes;
    } else {
      uint32_t top = 0;
#pragma unroll
      for (const uint32_t scale : stored.blocks) top = max(top, scale & 0x7FFF);
      if constexpr (kSplit > 1) top = max(top, __shfl_xor_sync(kAllLanes, top, kWarpTokens));
      const bool overflows = top >= 0x6000;  // 512 times a code would.
      factor = overflows ? 128 : 1;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
        multipliers.blocks[i] = MultiplyPairs(stored.blocks[i] * 0x10001, overflows ? 0x20002000 : kOnes);
    }
    factors.Write(Row(), factor);
    return multipliers;
  }

  // Starts copying the run's codes, with zeros for the tokens and channels that it lacks.
  __device__ __forceinline__ void CopyCodes(const TokenRun& run) const {
    const uint32_t thread = kDim > 128 ? SeldomThread() : threadIdx.x;
    const uint32_t lane = thread % kWarpLanes;
    const uint32_t first_row = thread / kWarpLanes * kWarpTokens;
    if (IsWhole(run)) {
      constexpr int kRowChunks = CodeBytes(PlaneTypes::kWidest, kDim) / 16;
      if constexpr (kWarpLanes % kRowChunks == 0) {
        constexpr int kAtOnce = kWarpLanes / kRowChunks;
        const std::byte* from = run.head + (plane_.codes + run.first_slot * kRowChunks * 16 + lane * 16);
#pragma unroll
        for (int token = 0; token < kWarpTokens; token += kAtOnce) {
          const uint32_t to =
              ChunkOffset(kTokens, first_row + lane / kRowChunks + token % 8, lane % kRowChunks);
          CopyAsync(raw_ + to + token / 8 * 8 * kPanelRowBytes, from + token * kRowChunks * 16, true);
        }
        return;
      }
    }
    const int first_token = lane / 8;
#pragma unroll
    for (int panel = 0; panel < kRawPanels; ++panel) {
      const uint32_t offset = panel * kPanelRowBytes + lane % 8 * 16;
      const std::byte* from =
          run.head + (plane_.codes + (run.first_slot + first_token) * plane_.row_bytes + offset);
      const int count = offset < plane_.row_bytes ? run.count - first_token : 0;
#pragma unroll
      for (int token = 0; token < kWarpTokens; token += 4) {
        const uint32_t to = ChunkOffset(kTokens, first_row + first_token + token % 8, lane % 8);
        CopyAsync(raw_ + to + (panel * kTokens + token / 8 * 8) * kPanelRowBytes,
                  from + token * plane_.row_bytes, token < count);
      }
    }
  }

  // Once the codes have come.
  template <class Await>
  __device__ __forceinline__ void Convert(const Scales& multipliers, const std::byte* operand,
                                          Await await_operand) const {
    PlaneTypes::Choose(dtype(), [&](auto stored) {
      if constexpr (!IsHalf(stored)) Convert<stored>(multipliers, operand, await_operand);
    });
  }

 private:
  static constexpr uint32_t kOnes = 0x3C003C00;

  template <DType kStored, class Await>
  __device__ __forceinline__ void Convert(const Scales& multipliers, const std::byte* operand,
                                          Await await_operand) const {
    // The loads go first, where there are registers for them: beside the tensor cores' own, each takes
    // hundreds of cycles.
    constexpr int kChunks = CodeBytes(kStored, kBlockValues) / 16;
    constexpr int kAtOnce = PlaneTypes::kOne ? std::gcd(kBlocks, 4 / kChunks) : 1;
#pragma unroll
    for (int first = 0; first < kBlocks; first += kAtOnce) {
      uint4 chunks[kAtOnce][kChunks];
#pragma unroll
      for (int i = 0; i < kAtOnce * kChunks; ++i)
        chunks[i / kChunks][i % kChunks] =
            SharedAt<uint4>(At<kChunks>(raw_, first + i / kChunks, i % kChunks));
      if (first == 0) await_operand();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        ConvertBlock<kStored>(first + i, chunks[i], multipliers.blocks[first + i], SharedAddress(operand));
    }
  }

  // Whether the run has all of the warp's tokens and channels, so that its copy needs no tests.
  __device__ __forceinline__ bool IsWhole(const TokenRun& run) const {
    return PlaneTypes::kOne && run.count >= kWarpTokens && plane_.dim == kDim;
  }

  static __device__ __forceinline__ int Token() { return Lane() % kWarpTokens; }
  static __device__ __forceinline__ int Row() { return Warp() * kWarpTokens + Token(); }
  static __device__ __forceinline__ int Block(int index) { return index * kSplit + Lane() / kWarpTokens; }

  // The address of `chunk` of the lane's block `index`, where a block has `kChunks`. In this order it takes
  // one instruction, and none of it can be kept in a register from step to step.
  template <int kChunks>
  static __device__ __forceinline__ uint32_t At(uint32_t buffer, int index, int chunk) {
    const int rest = index * kSplit * kChunks + chunk;
    return ((buffer + ChunkOffset(kTokens, Row(), Block(0) * kChunks)) ^ rest % 8 * 16) +
           rest / 8 * kTokens * kPanelRowBytes;
  }

  template <DType kStored, int kChunks>
  static __device__ __forceinline__ void ConvertBlock(int index, const uint4 (&chunks)[kChunks],
                                                      uint32_t multiplier, uint32_t operand) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4& chunk = chunks[i / 2 % kChunks];
      const uint2 low = UnpackCodes<kStored, Pairing::kLowBytes>(i % 2 == 0 ? chunk.x : chunk.z, i >= 2);
      const uint2 high = UnpackCodes<kStored, Pairing::kLowBytes>(i % 2 == 0 ? chunk.y : chunk.w, i >= 2);
      SharedAt<uint4>(At<4>(operand, index, i)) = {
          MultiplyPairs(low.x, multiplier), MultiplyPairs(low.y, multiplier),
          MultiplyPairs(high.x, multiplier), MultiplyPairs(high.y, multiplier)};
    }
  }

  const Plane& plane_;
  const uint32_t raw_;
};

}  // namespace shardattn::cuda::hopper
