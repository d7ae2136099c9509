// Brings a warpgroup's 64 query rows into shared memory, as the left operand of the first product. The four
// lanes that will hold a row's scores copy that row.
#pragma once

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/launch.h"

namespace shardattn::cuda::hopper {

// With `kLatent`, the last panel has the channels that follow the latent.
template <DType kOperand, int kPanels, bool kLatent = false>
class Queries {
 public:
  static constexpr int kBytes = kPanels * kGroupRows * kPanelRowBytes;

  // The warpgroup's rows start at `first_row` of each block.
  __device__ __forceinline__ Queries(const AttendParams& params, std::byte* buffer, int first_row)
      : params_(params), buffer_(SharedAddress(buffer)), first_row_(first_row) {}

  // Once the previous item's last scores are done.
  __device__ __forceinline__ void Start(const WorkItem& item) const {
    const int rows[] = {first_row_ + GroupRow(0), first_row_ + GroupRow(1)};
    const std::byte* from[] = {params_.Query(item, min(rows[0], item.block.rows - 1)),
                               params_.Query(item, min(rows[1], item.block.rows - 1))};
    if (!Widens() && params_.query_bytes() == kChunks * 16) {
      for (const std::byte*& row : from) row += SeldomThread() % 4 * 16;
#pragma unroll
      for (int i = 0; i < kChunks / 2; ++i) CopyAsync(OwnAt(i % 2, i / 2), from[i % 2] + i / 2 * 64, true);
      return CommitCopies();
    }
#pragma unroll 1
    for (int i = 0; i < kChunks; i += 4) {
      const int chunk = i + SeldomThread() % 4;
      const int offset = Offset(chunk);
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const bool exists = offset >= 0 && rows[which] < item.block.rows;
        if (Widens()) {
          CopyHalfChunkAsync(At(which, chunk), from[which] + offset / 2, exists);
        } else {
          CopyAsync(At(which, chunk), from[which] + offset, exists);
        }
      }
    }
    CommitCopies();
  }

  // Makes the rows ready, and returns what the products of the lane's two must be multiplied by.
  __device__ __forceinline__ float2 Finish(int barrier) const {
    AwaitCopies<0>();
    float2 factors{1, 1};
    if (Widens()) {
      Widen();
    } else if (Narrows()) {
      factors = {FitToFloat16(0), FitToFloat16(1)};
    }
    cutlass::arch::fence_view_async_shared();
    Meet(barrier, 1);
    return factors;
  }

  // After Finish(): whether a product of the warp's rows could be infinite.
  __device__ __forceinline__ bool MayOverflow() const {
    // Codes are finite, and an infinite query that is narrowed gets a factor of NaN.
    if (!IsHalf(kOperand) || Narrows()) return false;
    const bool huge_keys = IsHalf(params_.pool.shape.key_dtype) & (*params_.pool.holds_huge != 0);
    LargestPower largest(kOperand);
#pragma unroll 8
    for (int i = 0; i < kChunks / 2; ++i) largest.Add(SharedAt<uint4>(OwnAt(i % 2, i / 2)));
    return __any_sync(kAllLanes, (largest.value() >= kHugeQuery) | huge_keys);
  }

 private:
  static constexpr int kChunks = kPanels * 8;

  __device__ __forceinline__ bool Widens() const { return IsHalf(kOperand) && params_.float8_queries; }
  __device__ __forceinline__ bool Narrows() const {
    return kOperand == DType::kFloat16 && params_.pool.shape.dtype == DType::kBFloat16;
  }

  __device__ __forceinline__ uint32_t At(int which, int chunk) const {
    return buffer_ + ChunkOffset(kGroupRows, GroupRow(which), chunk);
  }

  // Where a chunk starts in a row of the operand's type, or -1 if it is padding.
  __device__ __forceinline__ int Offset(int chunk) const {
    const PoolShape& shape = params_.pool.shape;
    const bool in_latent = kLatent && chunk < kChunks - 8;
    const int offset =
        kLatent && !in_latent ? 2 * shape.value_dim + 16 * (chunk - (kChunks - 8)) : 16 * chunk;
    return offset < (in_latent ? shape.value_dim : shape.head_dim) * ElementBits(kOperand) / 8 ? offset : -1;
  }

  // That of the lane's chunk `index`, in one instruction.
  __device__ __forceinline__ uint32_t OwnAt(uint32_t which, uint32_t index) const {
    return (At(0, SeldomThread() % 4) ^ index % 2 * 64) +
           (index / 2 * kGroupRows + which * 8) * kPanelRowBytes;
  }

  // Of the lane's chunks of a bfloat16 row.
  __device__ __forceinline__ float OwnLargest(int which) const {
    LargestPower largest(DType::kBFloat16);
#pragma unroll 4
    for (int i = 0; i < kChunks / 4; ++i) largest.Add(SharedAt<uint4>(OwnAt(which, i)));
    return largest.value();
  }

  __device__ __forceinline__ void Widen() const {
#pragma unroll 1
    for (int i = 0; i < kChunks / 2; ++i) {
      const uint32_t place = OwnAt(i % 2, i / 2);
      SharedAt<uint4>(place) = WidenChunk(kOperand, SharedAt<uint2>(place));
    }
  }

  __device__ __forceinline__ float FitToFloat16(int which) const {
    const Float16Fit fit(ReduceLanes<1, 4>(OwnLargest(which), Max()));
    const auto narrow = [&](uint32_t word) {
      const float2 pair = WidenPair(DType::kBFloat16, word);
      return PackPair<DType::kFloat16>(pair.x * fit.factor, pair.y * fit.factor);
    };
    constexpr int kAtOnce = kPanels % 2 == 0 ? 4 : 2;
#pragma unroll 1
    for (int first = 0; first < kChunks / 4; first += kAtOnce) {
      uint4 chunks[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) chunks[i] = SharedAt<uint4>(OwnAt(which, first + i));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        SharedAt<uint4>(OwnAt(which, first + i)) = {narrow(chunks[i].x), narrow(chunks[i].y),
                                                    narrow(chunks[i].z), narrow(chunks[i].w)};
      }
    }
    return fit.inverse;
  }

  const AttendParams& params_;
  const uint32_t buffer_;
  const int first_row_;
};

}  // namespace shardattn::cuda::hopper
