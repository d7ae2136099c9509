// Times the GPU kernels alone. docs/performance.md describes the workloads and the method.
#include <functional>
#include <set>

#include "bench/kernel_workloads.h"
#include "bench/random_workloads.h"
#include "bench/report.h"
#include "bench/trial.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/runtime.h"
#include "tests/support/must.h"

namespace shardattn::bench {
namespace {

using testing::Must;
using testing::Rig;

constexpr float kReplayBudgetMs = 1000;  // Graphs that would take longer than this in all get fewer replays.
constexpr int kMinReplays = 3;
constexpr int kMaxReplays = 21;

// While the GPU goes on, the host checks the answers of this many workloads.
constexpr size_t kChecksAtOnce = 12;

void Check(cudaError_t error) { Must(cuda::ToStatus(error, "run a benchmark")); }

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
  cudaStream_t stream = cuda::StreamOf(rig.device());
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  for (int i = 0; i < launches; ++i) launch(i);
  cudaGraph_t graph = nullptr;
  Check(cudaStreamEndCapture(stream, &graph));
  const std::unique_ptr<CUgraph_st, cuda::Destroyer<cudaGraphDestroy>> graph_owner(graph);
  cudaGraphExec_t replay = nullptr;
  Check(cudaGraphInstantiate(&replay, graph));
  const std::unique_ptr<CUgraphExec_st, cuda::Destroyer<cudaGraphExecDestroy>> replay_owner(replay);

  const auto median_ms = [&](int replays) {
    std::vector<cuda::Event> ends;
    for (int i = 0; i <= replays; ++i) {
      Check(cudaGraphLaunch(replay, stream));
      Check(cudaEventRecord(ends.emplace_back(Must(cuda::CreateEvent(cudaEventDefault))).get(), stream));
    }
    rig.Finish();
    std::vector<double> times;
    for (int i = 0; i < replays; ++i) {
      float milliseconds = 0;
      Check(cudaEventElapsedTime(&milliseconds, ends[i].get(), ends[i + 1].get()));
      times.push_back(milliseconds);
    }
    return Percentile(times, 50);
  };
  const auto affordable = static_cast<int>(kReplayBudgetMs / median_ms(1));
  return 1e3 * median_ms(std::clamp(affordable, kMinReplays, kMaxReplays)) / launches;
}

double TimeAttention(Rig& rig, Trial& trial) {
  const TensorShape shape = trial.out_shape();
  const Buffer queries = trial.Queries();
  const Copies q(queries.size(), trial.launches(), queries.data());
  const Copies out(shape.bytes(), trial.launches());
  const Copies lse(shape.rows() * sizeof(float), trial.launches());
  const auto launch = [&](int i) { trial.Launch(i, q.at(i), out.at(i), lse.floats(i)); };
  launch(0);  // Makes the plan.
  const double us = Microseconds(rig, trial.launches(), launch);
  trial.Check(out.Read(trial.launches() - 1, shape));
  return us;
}

void TimeMerge(Rig& rig, Source& source, const std::string& name, int tokens, int count) {
  constexpr int kHeads = 32;
  constexpr int kVerifiedTokens = 64;
  const TensorShape shape{kDType, tokens, kHeads, kDim};
  const TensorShape lse_shape{DType::kFloat32, tokens, kHeads, 1};
  const Rotation rotation(count * shape.bytes());
  const int rotations = rotation.layers;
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
  PrintRow(name, Microseconds(rig, rotation.launches, launch), error,
           absl::StrFormat(R"(, "shape": {"states": %d, "tokens": %d, "heads": %d, "head_dim": %d})", count,
                           tokens, kHeads, kDim));
}

// Random workloads run only if they are asked for by their seed.
std::vector<Workload> ChosenWorkloads(const Chosen& chosen) {
  std::vector<Workload> workloads = GpuWorkloads();
  std::set<int> seeds;
  for (const std::string& part : chosen.parts) {
    const std::vector<std::string> words = absl::StrSplit(part, '/');
    int seed = 0;
    if (words.size() > 1 && words[0] == "random" && absl::SimpleAtoi(words[1], &seed) &&
        seeds.insert(seed).second)
      workloads.append_range(RandomWorkloads(seed));
  }
  std::erase_if(workloads, [&](const Workload& workload) { return !chosen(workload.name); });
  return workloads;
}

void Run(const Chosen& chosen) {
  Rig rig("cuda:0", {}, size_t{320} << 20);
  Source source;
  std::deque<std::pair<std::unique_ptr<Trial>, double>> timed;
  const auto report = [&](size_t left) {
    for (; timed.size() > left; timed.pop_front()) {
      const auto& [trial, us] = timed.front();
      trial->Report(us, absl::StrFormat(R"(, "floor_us": %.1f)", trial->workload().FloorUs()));
    }
  };
  for (const Workload& workload : ChosenWorkloads(chosen)) {
    auto trial = std::make_unique<Trial>(rig, source, workload);
    const double us = TimeAttention(rig, *trial);
    timed.emplace_back(std::move(trial), us);
    report(kChecksAtOnce);
  }
  report(0);
  for (const auto& [tokens, count] : {std::pair{64, 8}, {8192, 2}, {8192, 8}}) {
    const std::string name = absl::StrCat("merge/t", tokens, "-n", count);
    if (chosen(name)) TimeMerge(rig, source, name, tokens, count);
  }
}

}  // namespace
}  // namespace shardattn::bench

int main(int argc, char** argv) { return shardattn::bench::Main(argc, argv, shardattn::bench::Run); }
