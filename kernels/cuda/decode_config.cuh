// The shape of one variant of the decode kernel.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/ptx.cuh"

namespace shardattn::cuda {

template <DType kType, int kPaddedDim, int kRows>
struct DecodeConfig {
  static constexpr DType kDType = kType;
  static constexpr int kDim = kPaddedDim;  // Smaller heads are padded with zeros in shared memory.
  static constexpr int kBlockRows = kRows;

  // A warp takes up to 16 rows, in octets, which is the N side of a product. The warps that are left over
  // share each page's tokens, in steps of 16, which is the M side.
  static constexpr int kWarps = kDecodeThreads / kWarpLanes;
  static constexpr int kOctets = kBlockRows > 8 ? 2 : 1;
  static constexpr int kRowWarps = kBlockRows / (8 * kOctets);
  static constexpr int kTokenWarps = kWarps / kRowWarps;
  static constexpr int kSteps = kPageTokens / 16 / kTokenWarps;

  // A slot of the ring holds a block's queries, or a page's keys, or its values. All slots but the one in
  // use are being filled. At most 96 KiB, which every supported GPU has; a deeper ring is no faster.
  static constexpr int kChunks = kDim / 8;  // Of 16 bytes, in a row.
  static constexpr int kRowBytes = kDim * 2;
  static constexpr int kSlotBytes = kPageTokens * kRowBytes;
  static constexpr int kSlots = kDim == 256 ? 3 : 5;
  static constexpr int kSharedBytes = kSlots * kSlotBytes;

  // Where a chunk lies in its slot. The eight rows of a matrix land in different banks.
  static __device__ __forceinline__ uint32_t ChunkOffset(uint32_t row, uint32_t chunk) {
    return row * kRowBytes + (chunk ^ (row % 8)) * 16;
  }
};

}  // namespace shardattn::cuda
