// The shape of one variant of the decode kernel.
#pragma once

#include <algorithm>

#include "kernels/cuda/catalog.h"
#include "kernels/cuda/codes.cuh"
#include "kernels/score.h"

namespace shardattn::cuda::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarpLanes;

// What the GPUs with least shared memory give a block.
inline constexpr int kMaxSharedBytes = 99 << 10;

// A run of a plane's channels.
struct Panel {
  int plane;
  int channel;
};

// `PlaneTypes` are those that keys and values may each have. Smaller heads than `kPaddedDim` are padded with
// zeros in shared memory; kMaxLatentDim means a latent cache.
template <class PlaneTypes, int kPaddedDim, int kRowWarpCount, int kOctetCount>
struct Config {
  using Types = PlaneTypes;
  static constexpr int kValueDim = kPaddedDim;
  static constexpr bool kLatent = kValueDim == kMaxLatentDim;

  static constexpr bool kBlockScaled = Types::Has(DType::kQ8) || Types::Has(DType::kQ4);

  // Rows come in octets, the N side of a product, and tokens in groups of 16, the M side. The warps that the
  // rows leave over share a step's tokens. Narrow types make longer steps, of about as many bytes.
  static constexpr int kOctets = kOctetCount;  // Of one warp.
  static constexpr int kRowWarps = kRowWarpCount;
  static constexpr int kBlockRows = kRowWarps * kOctets * 8;
  static constexpr int kTokenWarps = kWarps / kRowWarps;
  static constexpr int kStepTiles = std::min(16 / ElementBits(Types::kWidest), kTokenWarps);
  static constexpr int kGroups = kStepTiles * kPageTokens / 16 / kTokenWarps;  // Of one warp, in one tile.

  // Whether the codes of keys in blocks keep their CodeOffset(), which saves instructions but takes
  // registers.
  static constexpr bool kOffsetKeys = kBlockScaled && kOctets < 3;

  // A step is the panels of its keys and then those of its values. A latent's come twice.
  static constexpr int kPanelDim = std::min(kValueDim, 128);
  static constexpr int kValuePanels = kValueDim / kPanelDim;
  static constexpr int kKeyPanels = kValuePanels + (kLatent ? 1 : 0);
  static constexpr int kKeyDim = kKeyPanels * kPanelDim;

  static __host__ __device__ constexpr Panel PanelAt(int index) {
    if (index >= kKeyPanels) return {PoolLayout::kValues, (index - kKeyPanels) * kPanelDim};
    if (kLatent && index == kValuePanels) return {PoolLayout::kKeys, 0};
    return {kLatent ? PoolLayout::kValues : PoolLayout::kKeys, index * kPanelDim};
  }

  // A slot of the ring holds one panel of a step, or queries as they came. At an item's end it serves the
  // warps to exchange kExchangeRows rows each.
  static constexpr int kTileBytes = kPageTokens * RowBytes(Types::kWidest, kPanelDim);
  static constexpr int kExchangeRows = 8 / kValuePanels;
  static constexpr int kExchangeStride = kValueDim + 4;
  static constexpr int kSlotBytes =
      std::max<int>(kStepTiles * kTileBytes, kWarps * kExchangeRows * kExchangeStride * sizeof(float));
  static constexpr int kQueryBytes = kKeyDim * 2 + sizeof(HeadTerms);
  static constexpr int kSlotQueries = std::min(kBlockRows, kSlotBytes / kQueryBytes);
  static constexpr int kQuerySlots = CeilDiv(kBlockRows, kSlotQueries);

  // Where a chunk of 16 bytes lies in a panel's codes. The eight rows of a matrix land in different banks.
  template <DType kDType>
  static __device__ __forceinline__ uint32_t ChunkOffset(uint32_t row, uint32_t chunk) {
    constexpr uint32_t kRowBytes = CodeBytes(kDType, kPanelDim);
    return row * kRowBytes + (chunk ^ (row % 8 / CeilDiv(128U, kRowBytes))) * 16;
  }
  template <DType kDType>
  static constexpr uint32_t kScalesOffset = kPageTokens * CodeBytes(kDType, kPanelDim);

  // The item that the warps are working on.
  struct Current {
    alignas(128) std::byte queries[kKeyPanels][kBlockRows * kPanelDim * 2];
    alignas(16) ScoreRule rules[kBlockRows];
    // For keys in blocks, what cancels CodeOffset(): for each pair of rows, the start of a product's four
    // sums.
    alignas(16) float offsets[kOffsetKeys ? kKeyDim / kBlockValues : 1][kOffsetKeys ? kBlockRows / 2 : 1][4];
    float sinks[kBlockRows];
    float latent_factors[kLatent ? kBlockRows : 1];
    WorkItem item;
    PositionRange unmasked;  // What all its rows see.
    int32_t modified;        // See CallIo::ModifiesScores().
  };

  // Each warp's copy of its values' block scales: see PanelReader::LiftScales().
  static constexpr int kLiftedScales = kBlockScaled ? kPanelDim / kBlockValues * kGroups * 16 : 8;
  using LiftedScales = uint16_t[kWarps][kLiftedScales];

  // All slots but the one in use are being filled. A deeper ring than five is no faster, and a variant that
  // is bound by its instructions does better with three, and with a third block if it has the registers.
  static constexpr bool kBusy = kValuePanels == 1 && kRowWarps == 1 && (kGroups == 4 || kOctets == 3);
  static constexpr int kMinBlocks = kBusy && kOctets == 1 ? 3 : 1;
  static constexpr int kSlots = std::min<int>(
      kBusy ? 3 : 5, (kMaxSharedBytes - sizeof(Current) - sizeof(LiftedScales) - 1024) / kSlotBytes);

  struct Shared {
    alignas(128) std::byte slots[kSlots][kSlotBytes];
    Current current;
    alignas(16) LiftedScales lifted_scales;
    Mass masses[kWarps * kExchangeRows];

    // Say what a slot holds: an item if it is the first of its queries, tiles if it is the first of a step.
    Tile tiles[kSlots][kStepTiles];
    WorkItem items[kSlots];
  };
  static_assert(kSlots >= 3 && kSlotBytes % 128 == 0 && sizeof(Shared) <= kMaxSharedBytes);

  // Where the calling warp stands.
  static __device__ __forceinline__ uint32_t FirstRow() { return Warp() % kRowWarps * kOctets * 8; }
  static __device__ __forceinline__ uint32_t StepTile() { return Warp() / (kWarps / kStepTiles); }
  static __device__ __forceinline__ uint32_t FirstSlot() {
    return Warp() / kRowWarps * kGroups * 16 % kPageTokens;
  }
};

}  // namespace shardattn::cuda::decode
