// Turns an item's queries, as they came, into the small operand of the first product.
#pragma once

#include "kernels/cuda/decode/config.cuh"

namespace shardattn::cuda::decode {

// A row takes this many lanes, each with eight channels of every panel.
template <class Config>
inline constexpr int kQueryLanes = Config::kPanelDim / 8;

// `raw` is the place of the block's `row` in a slot.
//
// Against codes, queries are float16 whatever they came as, so the row is scaled to fit. Their channels also
// take the order in which UnpackCodes() leaves the keys'.
template <class Config>
__device__ __forceinline__ void PrepareQuery(const AttendParams& params, const CallIo& call, uint32_t raw,
                                             int row, typename Config::Current& current) {
  const PoolShape& shape = params.pool.shape;
  const DType dtype = IsHalf(Config::Types::kWidest) ? Config::Types::Known(shape.dtype) : shape.dtype;
  const uint32_t chunk = SeldomThread() % kQueryLanes<Config>;
  const auto coded = [&](int index) {
    return !IsHalf(Config::Types::Known(params.pool.layout.planes[Config::PanelAt(index).plane].dtype));
  };

  uint4 words[Config::kKeyPanels] = {};
  LargestPower own(dtype);
#pragma unroll
  for (int index = 0; index < Config::kKeyPanels; ++index) {
    const Panel panel = Config::PanelAt(index);
    if (static_cast<int>(panel.channel + 8 * chunk) >= params.pool.layout.planes[panel.plane].dim) continue;
    const uint32_t channel =
        panel.channel + 8 * chunk + (index == Config::kValuePanels ? shape.value_dim : 0);
    words[index] = params.float8_queries ? WidenChunk(dtype, SharedAt<uint2>(raw + channel))
                                         : SharedAt<uint4>(raw + 2 * channel);
    if (coded(index)) own.Add(words[index]);
  }
  const Float16Fit fit(coded(0) ? ReduceLanes<1, kQueryLanes<Config>>(own.value(), Max()) : 0);

#pragma unroll
  for (int index = 0; index < Config::kKeyPanels; ++index) {
    const auto chunk_at = [&](uint32_t which) {
      return SharedAddress(current.queries[index]) +
             Config::template ChunkOffset<DType::kFloat16>(row, which);
    };
    if (!coded(index)) {
      SharedAt<uint4>(chunk_at(chunk)) = words[index];
      continue;
    }
    const auto fitted = [&](uint32_t word) {
      const float2 pair = WidenPair(dtype, word);
      return float2{pair.x * fit.factor, pair.y * fit.factor};
    };
    const float2 a = fitted(words[index].x), b = fitted(words[index].y);
    const float2 c = fitted(words[index].z), d = fitted(words[index].w);
    constexpr auto kPack = PackPair<DType::kFloat16>;
    SharedAt<uint2>(chunk_at(chunk & ~1U) + chunk % 2 * 8) = {kPack(a.x, b.x), kPack(c.x, d.x)};
    SharedAt<uint2>(chunk_at(chunk | 1U) + chunk % 2 * 8) = {kPack(a.y, b.y), kPack(c.y, d.y)};
    if constexpr (Config::kOffsetKeys) {
      const float sum = ((a.x + a.y) + (b.x + b.y)) + ((c.x + c.y) + (d.x + d.y));
      const float offset =
          ReduceLanes<1, 4>(-sum * CodeOffset(Config::Types::Known(shape.key_dtype), chunk % 4 >= 2), Sum());
      current
          .offsets[index * Config::kPanelDim / kBlockValues + chunk / 4][row / 2][chunk % 2 * 2 + row % 2] =
          offset;
    }
  }

  if (chunk != 0) return;
  HeadTerms terms = call.heads != nullptr ? SharedAt<HeadTerms>(raw + Config::kKeyDim * 2) : HeadTerms();
  if constexpr (Config::kLatent) {
    current.latent_factors[row] = fit.inverse;
  } else if (coded(0)) {
    terms.q_scale *= fit.inverse;
  }
  current.rules[row] = {call, terms, kLog2E};
  current.sinks[row] = terms.sink;
}

// Prepares the `rows` of a slot, which are the block's from `first_row` on. Spare lanes repeat the last.
template <class Config>
__device__ __forceinline__ void PrepareQueries(const AttendParams& params, const CallIo& call, uint32_t slot,
                                               int first_row, int rows, typename Config::Current& current) {
  constexpr int kLanes = kQueryLanes<Config>;
#pragma unroll 1
  for (int first = Uniform(Warp()) * (kWarpLanes / kLanes); first < rows; first += kThreads / kLanes) {
    const int row = min(first + static_cast<int>(SeldomThread() % kWarpLanes / kLanes), rows - 1);
    PrepareQuery<Config>(params, call, slot + row * Config::kQueryBytes, first_row + row, current);
  }
}

}  // namespace shardattn::cuda::decode
