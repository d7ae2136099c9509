// The two ends of a cascade: gathering the stems' queries, and joining each token's states.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/rows.cuh"

namespace shardattn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kStatesAtOnce = 2;

// One thread block for each token. Any that starts a run of one call's tokens writes that call's terms.
template <class Chunk>
__global__ void __launch_bounds__(kThreads) GatherQueries(const __grid_constant__ CascadeParams params) {
  const CallToken from = params.gathered[blockIdx.x];
  const bool first_of_call = blockIdx.x == 0 || params.gathered[blockIdx.x - 1].call != from.call;
  const CallIo& call = params.calls[from.call];
  AllowNextKernel();
  AwaitPreviousKernel();
  const size_t chunks = params.query_bytes / sizeof(Chunk);
#pragma unroll 4
  for (size_t i = threadIdx.x; i < chunks; i += kThreads)
    reinterpret_cast<Chunk*>(params.memory.queries)[blockIdx.x * chunks + i] =
        reinterpret_cast<const Chunk*>(call.q)[from.token * chunks + i];
  if (!first_of_call || call.heads == nullptr) return;
  for (int head = static_cast<int>(threadIdx.x); head < params.heads; head += kThreads)
    params.memory.terms[from.call * params.heads + head] = {.q_scale = call.heads[head].q_scale};
}

// One warp for each row.
template <int kWidth>
__global__ void __launch_bounds__(kThreads) JoinStems(const __grid_constant__ CascadeParams params) {
  const JoinedToken token = params.joined[blockIdx.x];
  const int head = static_cast<int>(blockIdx.y * (kThreads / kWarpLanes) + Warp());
  int links[kStatesAtOnce];
  const auto load_links = [&](int first) {
#pragma unroll
    for (int i = 0; i < kStatesAtOnce; ++i)
      links[i] = params.links[token.first_link + min(first + i, token.links - 1)];
  };
  load_links(0);
  AllowNextKernel();
  AwaitPreviousKernel();
  if (head >= params.heads) return;

  const RowShare<kWidth> share(threadIdx.x, params.dim);
  State<kWidth> state{};
  for (int first = 0; first < token.links; first += kStatesAtOnce) {
    if (first > 0) load_links(first);
    // `links` repeats the last already, so that no register is chosen at run time.
    share.template Add<kStatesAtOnce>(state, kStatesAtOnce, [&](int i) {
      const int row = links[i] * params.heads + head;
      return Part{{first + i < token.links ? params.memory.lse[row] : kEmpty, 1},
                  params.memory.values + row * params.dim};
    });
  }
  // The sink is in the token's own state.
  share.Finish(
      state, kEmpty,
      {params.calls[token.to.call], static_cast<size_t>(token.to.token) * params.heads + head, params.dim});
}

}  // namespace

cudaError_t LaunchGatherQueries(Queue queue, const CascadeParams& params, size_t tokens) {
  return Launch(queue, params.query_bytes % sizeof(uint4) == 0 ? GatherQueries<uint4> : GatherQueries<uint2>,
                tokens, kThreads, 0, params);
}

cudaError_t LaunchJoinStems(Queue queue, const CascadeParams& params, size_t tokens) {
  const int width = LaneChannels(params.dim);
  const auto kernel = width == 4 ? JoinStems<4> : (width == 8 ? JoinStems<8> : JoinStems<16>);
  return Launch(queue, kernel, dim3(tokens, CeilDiv(params.heads, kThreads / kWarpLanes)), kThreads, 0,
                params);
}

}  // namespace shardattn::cuda
