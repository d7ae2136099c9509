// The shape of one variant of the prefill kernel.
#pragma once

#include "kernels/cuda/hopper/expand.cuh"
#include "kernels/cuda/hopper/queries.cuh"

namespace shardattn::cuda::hopper {

// How a plane reaches shared memory.
enum class Feed : uint8_t {
  kBFloat16,  // By TMA.
  kFloat16,   // By TMA.
  kFloat8,    // By TMA, for fp8 queries on the fp8 tensor cores. Only for keys.
  kExpanded,  // To float16. If the other plane is compressed, this one may also be float16 already.
};

constexpr DType OperandOf(Feed feed) {
  return feed == Feed::kBFloat16 ? DType::kBFloat16
                                 : (feed == Feed::kFloat8 ? DType::kFloat8 : DType::kFloat16);
}

// Smaller heads are padded with zeros.
template <Feed kFeedOfKeys, Feed kFeedOfValues, int kPaddedKeyDim, int kPaddedValueDim>
struct PrefillConfig {
  static constexpr Feed kKeyFeed = kFeedOfKeys;
  static constexpr Feed kValueFeed = kFeedOfValues;
  static constexpr bool kKeyFactors = kKeyFeed >= Feed::kFloat8;
  static constexpr bool kValueFactors = kValueFeed == Feed::kExpanded;
  static constexpr bool kExpands = kKeyFactors || kValueFactors;
  static constexpr DType kKeyType = OperandOf(kKeyFeed);
  static constexpr DType kValueType = OperandOf(kValueFeed);
  static constexpr int kKeyDim = kPaddedKeyDim;
  static constexpr int kValueDim = kPaddedValueDim;
  static constexpr int kKeyPanels = CodeBytes(kKeyType, kPaddedKeyDim) / kPanelRowBytes;

  // Small heads spend their time in the softmax, which a third consumer helps to hide.
  static constexpr int kConsumers = kValueDim == 64 && !kExpands ? 3 : 2;
  static constexpr int kThreads = (kConsumers + 1) * kGroupThreads;
  static constexpr int kProducerRegisters = kExpands ? 88 : (kConsumers == 3 ? 32 : 24);
  static constexpr int kConsumerRegisters = (512 - kProducerRegisters) / kConsumers / 8 * 8;

  // Whether a consumer has too few registers to prepare scores while its weights are in use.
  static constexpr bool kTight = kConsumers > 2 || (kExpands && kValueDim > 128);

  static constexpr int kStepTiles = kValueDim > 128 || (kExpands && kKeyPanels > 2) ? 1 : 2;
  static constexpr int kTokens = kStepTiles * kPageTokens;
  using Keys = RingBuffers<kKeyPanels, kStepTiles, 2>;
  using Values = RingBuffers<kValueDim / kPanelChannels, kStepTiles, 2>;
  using GroupQueries = Queries<kKeyType, kKeyPanels>;

  // Without keys to expand in between, one buffer would leave the producer waiting for its copy.
  static constexpr int kRawValueStages = kKeyFeed == Feed::kExpanded ? 1 : 2;

  struct Label {
    __device__ __forceinline__ auto key_factors() const {
      return FactorsIf<kKeyFactors>(factors[PoolLayout::kKeys]);
    }
    __device__ __forceinline__ auto value_factors() const {
      return FactorsIf<kValueFactors>(factors[PoolLayout::kValues]);
    }

    // A warp's lanes share out the quarters of the factors, so that one load shows whether any has changed.
    __device__ __forceinline__ uint32_t OwnQuarter() const {
      if constexpr (!kExpands) return 0;
      const uint32_t plane = kKeyFactors && kValueFactors ? Lane() / kGroupWarps % 2 : kValueFactors;
      return __float_as_uint(factors[plane].quarters[Lane() % kGroupWarps]);
    }

    Step<kStepTiles> step;
    Factors<kStepTiles> factors[2];  // By plane.
  };

  struct Shared {
    Keys keys;
    Values values;
    std::byte queries[kConsumers][GroupQueries::kBytes];
    alignas(128) std::byte raw_keys[kKeyFeed == Feed::kExpanded ? kRawBytes<kKeyDim, kStepTiles> : 1];
    alignas(128) std::byte raw_values[kRawValueStages][kValueFactors ? kRawBytes<kValueDim, kStepTiles> : 1];
    Label labels[kLabels];
    RingBarriers<Keys::kStages> key_barriers;
    RingBarriers<Values::kStages> value_barriers;
  };
};

}  // namespace shardattn::cuda::hopper
