// Times the GPU kernels alone. docs/performance.md describes the workloads and the method.
#include <functional>

#include "bench/report.h"
#include "bench/workloads.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/runtime.h"
#include "tests/support/must.h"
#include "tests/support/rig.h"

namespace shardattn::bench {
namespace {

using testing::Must;
using testing::Rig;

// Launches take turns on inputs of this size in all, six times an H100's L2 cache.
constexpr size_t kRotationBytes = 300'000'000;
constexpr int kMinLaunches = 10;

void Check(cudaError_t error) { Must(cuda::ToStatus(error, "run a benchmark")); }

int Rotations(size_t bytes) { return static_cast<int>(CeilDiv(kRotationBytes, bytes)); }

// Equal copies of a tensor in GPU memory.
class Copies {
 public:
  Copies(size_t bytes, int count, const void* from = nullptr)
      : bytes_(bytes), count_(count), memory_(Must(cuda::AllocateDeviceMemory(bytes * count))) {
    Check(cudaMemset(memory_.get(), 0xFF, bytes * count));
    for (int i = 0; from != nullptr && i < count; ++i)
      Check(cudaMemcpy(at(i), from, bytes, cudaMemcpyDefault));
    Check(cudaDeviceSynchronize());
  }

  std::byte* at(int launch) const { return memory_.get() + launch % count_ * bytes_; }
  float* floats(int launch) const { return reinterpret_cast<float*>(at(launch)); }

  HostTensor Read(int launch, const TensorShape& shape) const {
    HostTensor tensor(shape);
    Check(cudaMemcpy(tensor.mutable_view().data, at(launch), shape.bytes(), cudaMemcpyDefault));
    return tensor;
  }

 private:
  size_t bytes_;
  int count_;
  cuda::DeviceMemory memory_;
};

// The median time of a launch, over replays of a graph of launch(0) … launch(launches - 1).
double Microseconds(Rig& rig, int launches, const std::function<void(int)>& launch) {
  constexpr int kReplays = 21;
  cudaStream_t stream = cuda::StreamOf(rig.device());
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  for (int i = 0; i < launches; ++i) launch(i);
  cudaGraph_t graph = nullptr;
  Check(cudaStreamEndCapture(stream, &graph));
  const std::unique_ptr<CUgraph_st, cuda::Destroyer<cudaGraphDestroy>> graph_owner(graph);
  cudaGraphExec_t replay = nullptr;
  Check(cudaGraphInstantiate(&replay, graph));
  const std::unique_ptr<CUgraphExec_st, cuda::Destroyer<cudaGraphExecDestroy>> replay_owner(replay);

  std::vector<cuda::Event> ends;
  for (int i = 0; i <= kReplays; ++i) {
    Check(cudaGraphLaunch(replay, stream));
    Check(cudaEventRecord(ends.emplace_back(Must(cuda::CreateEvent(cudaEventDefault))).get(), stream));
  }
  rig.Finish();
  std::vector<double> times;
  for (int i = 0; i < kReplays; ++i) {
    float milliseconds = 0;
    Check(cudaEventElapsedTime(&milliseconds, ends[i].get(), ends[i + 1].get()));
    times.push_back(1e3 * milliseconds / launches);
  }
  return Percentile(times, 50);
}

void TimeAttention(Rig& rig, Source& source, const Workload& workload) {
  const std::vector<reference::Problem> problems = workload.Draw(source);
  size_t bytes = 0;
  for (const reference::Problem& problem : problems) bytes += 2 * problem.k.shape.bytes();
  const int layers = Rotations(bytes);
  const int launches = layers * CeilDiv(kMinLaunches, layers);
  testing::PagedBatch batch(rig, problems, layers);
  const TensorShape shape = batch.out_shape(kDType);
  const TensorShape lse_shape{DType::kFloat32, shape.tokens, shape.heads, 1};
  const Copies q(shape.bytes(), launches, batch.Queries().data());
  const Copies out(shape.bytes(), launches);
  const Copies lse(lse_shape.bytes(), launches);
  const auto launch = [&](int i) {
    const CallIo call{q.at(i),
                      out.at(i),
                      lse.floats(i),
                      static_cast<float>(problems[0].scale),
                      static_cast<int16_t>(i % layers),
                      kDType};
    Must(batch.pool().Attend(batch.batch(), {&call, 1}));
  };

  launch(launches - 1);
  rig.Finish();
  const double error = Verified(
      workload.name,
      batch.Compare({out.Read(launches - 1, shape), lse.Read(launches - 1, lse_shape)}, kVerifiedQueries).o);
  PrintRow(workload.name, Microseconds(rig, launches, launch), error);
}

void TimeMerge(Rig& rig, Source& source, const std::string& name, int tokens, int count) {
  constexpr int kHeads = 32;
  constexpr int kVerifiedTokens = 64;
  const TensorShape shape{kDType, tokens, kHeads, kDim};
  const TensorShape lse_shape{DType::kFloat32, tokens, kHeads, 1};
  const int rotations = Rotations(count * shape.bytes());
  const auto last_tokens = [&](TensorView all) {
    return SliceTokens(all, tokens - kVerifiedTokens, kVerifiedTokens);
  };
  std::vector<std::pair<Copies, Copies>> states;
  std::vector<reference::State> exact;
  for (int i = 0; i < count; ++i) {
    const TensorView o = source.Take(tokens, kHeads);
    const HostTensor lse = HostTensor::Random(lse_shape, i);
    states.emplace_back(Copies(shape.bytes(), rotations, o.data),
                        Copies(lse_shape.bytes(), rotations, lse.view().data));
    exact.push_back({reference::Decode(last_tokens(o)), reference::Decode(last_tokens(lse.view()))});
  }
  const Copies out(shape.bytes(), rotations);
  const Copies lse(lse_shape.bytes(), rotations);
  const auto launch = [&](int i) {
    MergeJob job{{}, kDType, shape.rows(), kDim, out.at(i), lse.floats(i), kDType};
    for (const auto& [state_o, state_lse] : states)
      job.states.push_back({state_o.at(i), state_lse.floats(i)});
    Must(rig.device().Merge(job));
  };

  launch(0);
  rig.Finish();
  reference::ErrorMeter meter(kDType);
  meter.Add(last_tokens(out.Read(0, shape).view()), reference::Merge(exact).o);
  const double error = Verified(name, meter);
  PrintRow(name, Microseconds(rig, rotations * CeilDiv(kMinLaunches, rotations), launch), error);
}

void Run(const std::function<bool(const std::string&)>& chosen) {
  const Workload workloads[] = {
      {"decode/bf16/1x1k", {{1, 1024}}},
      {"decode/bf16/1x8k", {{1, 8192}}},
      {"decode/bf16/1x128k", {{1, 131072}}},
      {"decode/bf16/8x4k", {{8, 4096}}},
      {"decode/bf16/64x4k", {{64, 4096}}},
      {"decode/bf16/512x256", {{512, 256}}},
      {"decode/bf16/32x32k", {{32, 32768}}},
      {"decode/bf16/skew", {{63, 512}, {1, 131072}}},
      {"decode/bf16/mtp3", {{16, 32768}}, 3, 24, 4},
      {"decode/bf16/rank-1m", {{1, 1 << 20}}, 1, 8, 1},
      {"prefill/bf16/16x1k", {{16, 1024}}, 1024},
      {"prefill/bf16/1x8k", {{1, 8192}}, 8192},
      {"prefill/bf16/chunk-2k-64k", {{1, 65536}}, 2048},
  };
  Rig rig("cuda:0", {}, size_t{256} << 20);
  Source source;
  for (const Workload& workload : workloads) {
    if (chosen(workload.name)) TimeAttention(rig, source, workload);
  }
  for (const auto& [tokens, count] : {std::pair{64, 8}, {8192, 2}, {8192, 8}}) {
    const std::string name = absl::StrCat("merge/t", tokens, "-n", count);
    if (chosen(name)) TimeMerge(rig, source, name, tokens, count);
  }
}

}  // namespace
}  // namespace shardattn::bench

int main(int argc, char** argv) { return shardattn::bench::Main(argc, argv, shardattn::bench::Run); }
