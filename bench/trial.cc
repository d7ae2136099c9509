#include "bench/trial.h"

#include "bench/report.h"
#include "tests/support/must.h"

namespace shardattn::bench {
namespace {

constexpr size_t kRotationBytes = 300'000'000;  // Six times an H100's L2 cache.
constexpr size_t kMaxRotations = 256;
constexpr int kMinLaunches = 10;

size_t InputBytes(const Workload& workload, std::span<const reference::Problem> problems) {
  size_t bytes = 0;
  for (const reference::Problem& problem : problems)
    bytes += problem.q.shape.bytes() + problem.k.shape.tokens * workload.TokenBytes();
  return bytes;
}

testing::PoolOptions PoolFor(const Workload& workload, int layers) {
  testing::PoolOptions pool{.layers = layers,
                            .dtype = kDType,
                            .key_dtype = workload.key_format(),
                            .value_dtype = workload.format,
                            .deterministic = workload.deterministic,
                            .poison = false};
  if (workload.float8_queries) pool.scales = {0.011F, 0.013F};
  return pool;
}

// Puts the first entry's tiles before those of each of the others.
Batch WithPrefix(const Batch& own) {
  Batch batch{own.query_heads, own.float8_queries, own.mask};
  for (BatchEntry entry : std::span(own.entries).subspan(1)) {
    const auto first = static_cast<int32_t>(batch.tiles.size());
    for (const BatchEntry& part : {own.entries[0], entry})
      std::copy_n(own.tiles.begin() + part.first_tile, part.tiles, std::back_inserter(batch.tiles));
    entry.first_tile = first;
    entry.tiles += own.entries[0].tiles;
    batch.entries.push_back(entry);
  }
  return batch;
}

// The last `keep` query heads of each KV head.
HostTensor LastHeads(TensorView tensor, int64_t kv_heads, int64_t keep) {
  const auto [dtype, tokens, heads, dim] = tensor.shape;
  HostTensor kept({dtype, tokens, kv_heads * keep, dim});
  const size_t row_bytes = RowBytes(dtype, dim);
  for (int64_t group = 0; group < tokens * kv_heads; ++group) {
    std::copy_n(
        static_cast<const std::byte*>(tensor.data) + ((group + 1) * (heads / kv_heads) - keep) * row_bytes,
        keep * row_bytes, static_cast<std::byte*>(kept.mutable_view().data) + group * keep * row_bytes);
  }
  return kept;
}

// Compares a few heads of `out` with the problem's answer, which also attends over `prefix` if there is one.
reference::ErrorMeter Sample(reference::Problem problem, const std::optional<reference::Problem>& prefix,
                             TensorView out) {
  constexpr int64_t kRowsPerKvHead = 4;
  const int64_t heads = problem.q.shape.heads;
  const int64_t kv_heads = problem.k.shape.heads;
  const int64_t keep = std::min(heads / kv_heads, CeilDiv(kRowsPerKvHead, out.shape.tokens));
  const HostTensor q = LastHeads(problem.q, kv_heads, keep);
  problem.q = q.view();
  for (std::vector<float>* terms : {&problem.slopes, &problem.sinks}) {
    if (terms->empty()) continue;
    const HostTensor kept = LastHeads({{DType::kFloat32, 1, heads, 1}, terms->data()}, kv_heads, keep);
    const auto* first = static_cast<const float*>(kept.view().data);
    terms->assign(first, first + kv_heads * keep);
  }
  reference::State exact = reference::Attend(problem);
  if (prefix) {
    problem.k = prefix->k;
    problem.v = prefix->v;
    problem.key_positions.clear();
    problem.sinks.clear();
    exact = reference::Merge(std::vector{reference::Attend(problem), exact});
  }
  reference::ErrorMeter meter(kDType);
  meter.Add(LastHeads(out, kv_heads, keep).view(), exact.o);
  return meter;
}

}  // namespace

Rotation::Rotation(size_t input_bytes)
    : layers(static_cast<int>(std::min(CeilDiv(kRotationBytes, input_bytes), kMaxRotations))),
      launches(layers * CeilDiv(kMinLaunches, layers)) {}

Trial::Trial(testing::Rig& rig, Source& source, Workload workload)
    : Trial(rig, workload.Draw(source), workload) {}

Trial::Trial(testing::Rig& rig, const std::vector<reference::Problem>& problems, Workload& workload)
    : workload_(std::move(workload)),
      rotation_(InputBytes(workload_, problems)),
      stored_(rig, problems, PoolFor(workload_, rotation_.layers)),
      batch_(workload_.shared_tokens > 0 ? WithPrefix(stored_.batch()) : stored_.batch()) {}

void Trial::Launch(int index, const std::byte* q, std::byte* out, float* lse) {
  CallIo call = stored_.Call(kDType);
  call.q = q;
  call.out = out;
  call.lse = lse;
  call.layer = static_cast<int16_t>(index % rotation_.layers);
  testing::Must(stored_.pool().Attend(batch_, {&call, 1}));
}

// The reference is slow, so it checks the last queries of the last sequences.
void Trial::Check(HostTensor out) {
  constexpr size_t kSequences = 8;
  const int queries = std::min(workload_.queries, kVerifiedQueries);
  const size_t end = stored_.batch().entries.size();
  const size_t first = end - std::min(batch_.entries.size(), kSequences);
  std::vector<reference::Problem> problems;
  for (size_t i = first; i < end; ++i) problems.push_back(testing::LastQueries(stored_.Stored(i), queries));
  const auto prefix = workload_.shared_tokens > 0 ? std::optional(stored_.Stored(0)) : std::nullopt;
  error_ = std::async(std::launch::async, [=, this, out = std::move(out)] {
    std::vector meters(problems.size(), reference::ErrorMeter(kDType));
    testing::InParallel(problems.size(), [&](size_t i) {
      const BatchEntry& entry = stored_.batch().entries[first + i];
      meters[i] = Sample(problems[i], prefix,
                         out.tokens(entry.first_token + entry.queries.size() - queries, queries));
    });
    for (size_t i = 1; i < meters.size(); ++i) meters[0].Add(meters[i]);
    return meters[0];
  });
}

void Trial::Report(double us, const std::string& more) {
  PrintRow(workload_.name, us, Verified(workload_.name, error_.get()),
           absl::StrCat(more, R"(, "shape": )", workload_.Shape()));
}

}  // namespace shardattn::bench
