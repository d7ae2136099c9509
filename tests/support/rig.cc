#include "tests/support/rig.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <random>

#include "base/cores.h"
#include "tests/support/must.h"
#include "tests/support/test_executor.h"

namespace shardattn::testing {
namespace {

// The problem's key positions, cut where pages end.
std::vector<PositionRange> PageRanges(const reference::Problem& problem) {
  std::vector<PositionRange> ranges = problem.key_positions;
  if (ranges.empty()) ranges.push_back({0, static_cast<int32_t>(problem.k.shape.tokens)});
  std::vector<PositionRange> cut;
  for (const PositionRange range : ranges) {
    for (int32_t begin = range.begin; begin < range.end; begin = cut.back().end) {
      cut.push_back({begin, std::min(range.end, (begin / kPageTokens + 1) * kPageTokens)});
    }
  }
  return cut;
}

StateTensors Collect(const TensorShape& shape, const Buffer& out, const Buffer& lse) {
  return {HostTensor::CopyOf({shape, out.data()}),
          HostTensor::CopyOf({{DType::kFloat32, shape.tokens, shape.heads, 1}, lse.data()})};
}

}  // namespace

Rig::Rig(const std::string& device, const DeviceOptions& options, size_t host_bytes)
    : device_(Must(OpenDevice(device, options))),
      arena_(Must(Arena::Create(host_bytes))),
      pin_(Must(device_->PinHostMemory(arena_->memory()))) {}

void Rig::Finish() {
  TestExecutor executor;
  std::optional<Status> result;
  device_->WhenDone(executor, [&](Status status) { result = std::move(status); });
  executor.RunUntil([&] { return result.has_value(); });
  Must(result.value());
}

Buffer Rig::Copy(TensorView tensor) {
  return Must(arena_->Gather(Borrow(tensor.data, tensor.shape.bytes())));
}

Buffer Rig::Poisoned(size_t size) {
  Buffer buffer = Must(arena_->Allocate(size));
  std::fill_n(buffer.data(), size, std::byte{0xFF});
  return buffer;
}

StateTensors Rig::Merge(const std::vector<StateTensors>& states, TensorShape shape, DType out_dtype) {
  MergeJob job{
      .states = {}, .dtype = shape.dtype, .rows = shape.rows(), .dim = static_cast<int32_t>(shape.dim)};
  std::vector<Buffer> inputs;
  for (const StateTensors& state : states) {
    const std::byte* o = inputs.emplace_back(Copy(state.o.view())).data();
    job.states.push_back({o, reinterpret_cast<float*>(inputs.emplace_back(Copy(state.lse.view())).data())});
  }
  shape.dtype = job.out_dtype = out_dtype;
  const Buffer out = Poisoned(shape.bytes());
  const Buffer lse = Poisoned(shape.rows() * sizeof(float));
  job.out = out.data();
  job.lse = reinterpret_cast<float*>(lse.data());
  Must(device_->Merge(job));
  Finish();
  return Collect(shape, out, lse);
}

PagedBatch::PagedBatch(Rig& rig, std::vector<reference::Problem> problems, int layers, int min_pages)
    : rig_(rig), problems_(std::move(problems)) {
  const reference::Problem& first = problems_[0];
  batch_.query_heads = static_cast<int32_t>(first.q.shape.heads);
  batch_.mask.causal = first.causal;
  int32_t used = 0;
  for (const reference::Problem& problem : problems_) {
    const std::vector<PositionRange> ranges = PageRanges(problem);
    const auto queries = static_cast<int32_t>(problem.q.shape.tokens);
    batch_.entries.push_back({.first_token = tokens_,
                              .queries = {problem.position, problem.position + queries},
                              .first_tile = static_cast<int32_t>(batch_.tiles.size()),
                              .tiles = static_cast<int32_t>(ranges.size())});
    tokens_ += queries;
    for (size_t i = 0; i < ranges.size(); ++i) {
      if (i == 0 || ranges[i].begin / kPageTokens != ranges[i - 1].begin / kPageTokens) ++used;
      batch_.tiles.emplace_back(used - 1, ranges[i]);
    }
  }

  pool_ = Must(rig.device().CreatePool({.dtype = first.k.shape.dtype,
                                        .layers = layers,
                                        .pages = std::max({used, min_pages, 1}),
                                        .kv_heads = static_cast<int32_t>(first.k.shape.heads),
                                        .head_dim = static_cast<int32_t>(first.k.shape.dim),
                                        .value_dim = static_cast<int32_t>(first.v.shape.dim)}));
  std::vector<int32_t> pages(used);
  std::iota(pages.begin(), pages.end(), pool_->shape().pages - used);
  std::ranges::shuffle(pages, std::mt19937(used));
  for (Tile& tile : batch_.tiles) tile = Tile(pages[tile.page()], tile.positions());

  const Buffer nans = rig.Poisoned(pool_->shape().strides().page);
  std::vector<TileWrite> poison;
  for (int layer = 0; layer < layers; ++layer) {
    for (const int32_t page : pages)
      poison.push_back({nans.data(), nans.data(), Tile(page, {0, kPageTokens}), layer});
  }
  Must(pool_->Append(poison));
  rig.Finish();
  for (size_t i = 0; i < problems_.size(); ++i) {
    Store(problems_[i],
          std::span(batch_.tiles).subspan(batch_.entries[i].first_tile, batch_.entries[i].tiles));
  }
}

void PagedBatch::Store(const reference::Problem& problem, std::span<const Tile> tiles) {
  constexpr size_t kTilesAtOnce = 32;
  int64_t token = 0;
  while (!tiles.empty()) {
    const auto some = tiles.first(std::min(tiles.size(), kTilesAtOnce));
    tiles = tiles.subspan(some.size());
    std::vector<Buffer> inputs;
    std::vector<TileWrite> writes;
    for (const Tile tile : some) {
      const std::byte* k = inputs.emplace_back(rig_.Copy(SliceTokens(problem.k, token, tile.size()))).data();
      const std::byte* v = inputs.emplace_back(rig_.Copy(SliceTokens(problem.v, token, tile.size()))).data();
      for (int layer = 0; layer < pool_->shape().layers; ++layer) writes.push_back({k, v, tile, layer});
      token += tile.size();
    }
    Must(pool_->Append(writes));
    rig_.Finish();
  }
}

Buffer PagedBatch::Queries() {
  const size_t token_bytes = problems_[0].q.shape.token_bytes();
  Buffer q = rig_.Poisoned(tokens_ * token_bytes);
  for (size_t i = 0; i < problems_.size(); ++i) {
    CopyTo(Borrow(problems_[i].q.data, problems_[i].q.shape.bytes()),
           q.data() + batch_.entries[i].first_token * token_bytes);
  }
  return q;
}

TensorShape PagedBatch::out_shape(DType dtype) const {
  return {dtype, tokens_, batch_.query_heads, pool_->shape().value_dim};
}

StateTensors PagedBatch::Attend(DType out_dtype) {
  const TensorShape shape = out_shape(out_dtype);
  const Buffer q = Queries();
  const Buffer out = rig_.Poisoned(shape.bytes());
  const Buffer lse = rig_.Poisoned(shape.rows() * sizeof(float));
  const CallIo call{.q = q.data(),
                    .out = out.data(),
                    .lse = reinterpret_cast<float*>(lse.data()),
                    .scale = static_cast<float>(problems_[0].scale),
                    .layer = static_cast<int16_t>(pool_->shape().layers - 1),
                    .out_dtype = out_dtype};
  Must(pool_->Attend(batch_, {&call, 1}));
  rig_.Finish();
  return Collect(shape, out, lse);
}

PagedBatch::Errors PagedBatch::Compare(const StateTensors& actual, int queries) const {
  const Errors none{reference::ErrorMeter(pool_->shape().dtype), 0};
  std::vector<Errors> errors(problems_.size(), none);
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < problems_.size(); i = next++) {
      const reference::Problem problem = LastQueries(problems_[i], queries);
      const reference::State exact = reference::Attend(problem);
      const int64_t count = problem.q.shape.tokens;
      const int64_t first = batch_.entries[i].first_token + batch_.entries[i].queries.size() - count;
      errors[i].o.Add(actual.o.tokens(first, count), exact.o);
      errors[i].lse = LseError(actual.lse.tokens(first, count), exact.lse);
    }
  };
  {
    std::vector<std::jthread> helpers(std::min<size_t>(UsableCores(), problems_.size()) - 1);
    for (std::jthread& helper : helpers) helper = std::jthread(work);
    work();
  }
  Errors all = none;
  for (const Errors& one : errors) {
    all.o.Add(one.o);
    all.lse = std::max(all.lse, one.lse);
  }
  return all;
}

reference::Problem LastQueries(reference::Problem problem, int count) {
  const auto skipped = static_cast<int32_t>(std::max<int64_t>(0, problem.q.shape.tokens - count));
  problem.q = SliceTokens(problem.q, skipped, problem.q.shape.tokens - skipped);
  problem.position += skipped;
  return problem;
}

double LseError(TensorView actual, std::span<const double> exact) {
  const std::vector<double> values = reference::Decode(actual);
  double worst = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    if (values.at(i) == exact[i]) continue;
    const double error = std::abs(values[i] - exact[i]) / std::max(1.0, std::abs(exact[i]));
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
  return worst;
}

}  // namespace shardattn::testing
