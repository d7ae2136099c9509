// How the latent kernel's expander learns where its tokens are. It has no registers to walk the plan with, so
// one of the producer's warps does.
#pragma once

#include "kernels/cuda/hopper/steps.cuh"

namespace shardattn::cuda::hopper {

inline constexpr int kWarpTokens = kPageTokens / kGroupWarps;

// For each step, a quarter of the tile for each of the expander's warps. After the last, their heads are
// null.
class RunRing {
 public:
  __device__ __forceinline__ void Init() { barriers_.Init(1, kGroupWarps); }

  // Lane w posts the run of warp w.
  __device__ __forceinline__ void Post(const TokenRun& run, uint32_t index) {
    barriers_.AwaitEmpty(index);
    if (Lane() < kGroupWarps) runs_[index % kStages][Lane()] = run;
    barriers_.Arrive(index);
  }

  __device__ __forceinline__ TokenRun Take(uint32_t index) {
    barriers_.AwaitFull(index);
    const TokenRun run = runs_[index % kStages][GroupWarp()];
    barriers_.Release(index);
    return run;
  }

 private:
  static constexpr int kStages = 4;

  TokenRun runs_[kStages][kGroupWarps];
  RingBarriers<kStages> barriers_;
};

}  // namespace shardattn::cuda::hopper
