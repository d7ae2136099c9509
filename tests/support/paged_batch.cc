#include "tests/support/paged_batch.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "base/cores.h"
#include "tests/support/must.h"

namespace shardattn::testing {
namespace {

constexpr size_t kTilesAtOnce = 32;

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

RowLayout LayoutOf(DType dtype, int64_t dim) { return {dtype, static_cast<uint32_t>(RowBytes(dtype, dim))}; }

}  // namespace

PagedBatch::PagedBatch(Rig& rig, std::vector<reference::Problem> problems, const PoolOptions& options)
    : rig_(rig), problems_(std::move(problems)) {
  const reference::Problem& first = problems_[0];
  batch_.query_heads = static_cast<int32_t>(first.q.shape.heads);
  batch_.float8_queries = first.q.shape.dtype == DType::kFloat8;
  batch_.mask = {first.causal, first.window, first.chunk};
  int32_t used = 0;
  for (const reference::Problem& problem : problems_) {
    const std::vector<PositionRange> ranges = PageRanges(problem);
    const auto queries = static_cast<int32_t>(problem.q.shape.tokens);
    batch_.entries.push_back({.first_token = tokens_,
                              .queries = {problem.position, problem.position + queries},
                              .custom = problem.custom,
                              .first_tile = static_cast<int32_t>(batch_.tiles.size()),
                              .tiles = static_cast<int32_t>(ranges.size()),
                              .biased = !problem.slopes.empty()});
    tokens_ += queries;
    const size_t index = shared_tiles_.size();
    int32_t& shared = shared_tiles_.emplace_back(0);
    for (size_t other = 0; options.share_pages && other < index; ++other) {
      for (const int32_t count = SharedTiles(index, ranges, other); shared < count; ++shared)
        batch_.tiles.push_back(Tile(TilesOf(other)[shared]));
    }
    for (size_t i = shared; i < ranges.size(); ++i) {
      if (i == 0 || ranges[i].begin / kPageTokens != ranges[i - 1].begin / kPageTokens) ++used;
      batch_.tiles.emplace_back(used - 1, ranges[i]);
    }
  }

  pool_ = Must(rig.device().CreatePool({.dtype = options.dtype.value_or(first.q.shape.dtype),
                                        .key_dtype = options.key_dtype.value_or(first.k.shape.dtype),
                                        .value_dtype = options.value_dtype.value_or(first.v.shape.dtype),
                                        .latent = first.latent,
                                        .layers = options.layers,
                                        .pages = std::max({used, options.min_pages, 1}),
                                        .kv_heads = static_cast<int32_t>(first.k.shape.heads),
                                        .head_dim = static_cast<int32_t>(first.q.shape.dim),
                                        .value_dim = static_cast<int32_t>(first.v.shape.dim),
                                        .deterministic = options.deterministic}));
  std::vector<int32_t> pages(used);
  std::ranges::iota(pages, pool_->shape().pages - used);
  std::ranges::shuffle(pages, std::mt19937(used));
  for (Tile& tile : batch_.tiles) tile = Tile(pages[tile.page()], tile.positions());
  if (options.poison) Poison(pages);
  for (size_t i = 0; i < problems_.size(); ++i) Store(i, options);
  StageVariants();
}

std::span<const Tile> PagedBatch::TilesOf(size_t problem) const {
  return std::span(batch_.tiles).subspan(batch_.entries[problem].first_tile, batch_.entries[problem].tiles);
}

// Only for problems whose keys start at position 0.
int32_t PagedBatch::SharedTiles(size_t problem, std::span<const PositionRange> ranges, size_t other) const {
  const auto same = [&](TensorView reference::Problem::* tensor, PositionRange range) {
    const TensorView own = SliceTokens(problems_[problem].*tensor, range.begin, range.size());
    return std::memcmp(own.data, SliceTokens(problems_[other].*tensor, range.begin, 0).data,
                       own.shape.bytes()) == 0;
  };
  const auto equal = [&](PositionRange range, Tile tile) {
    return range == tile.positions() && same(&reference::Problem::k, range) &&
           same(&reference::Problem::v, range);
  };
  return static_cast<int32_t>(std::ranges::mismatch(ranges, TilesOf(other), equal).in1 - ranges.begin());
}

void PagedBatch::Poison(std::span<const int32_t> pages) {
  const PoolShape& shape = pool_->shape();
  const Buffer nans = rig_.Poisoned(shape.layout().page_bytes);
  std::vector<TileRows> writes;
  for (int layer = 0; layer < shape.layers; ++layer) {
    for (const int32_t page : pages)
      writes.push_back({{nans.data(), nans.data()}, Tile(page, {0, kPageTokens}), layer});
  }
  // With a stride of 0, the device reads little.
  Must(pool_->Append({RowLayout{shape.key_dtype, 0}, RowLayout{shape.value_dtype, 0}}, writes));
  rig_.Finish();
}

void PagedBatch::Store(size_t problem, const PoolOptions& options) {
  const TensorView tensors[] = {problems_[problem].k, problems_[problem].v};
  RowLayouts layouts;
  Buffer scales[2];
  for (const int plane : {0, 1}) {
    layouts[plane] = LayoutOf(tensors[plane].shape.dtype, tensors[plane].shape.dim);
    if (!options.scales) continue;
    scales[plane] = rig_.Copy<float>(std::vector(pool_->shape().kv_heads, (*options.scales)[plane]));
    layouts[plane].scales = reinterpret_cast<const float*>(scales[plane].data());
  }
  int64_t token = int64_t{shared_tiles_[problem]} * kPageTokens;
  for (std::span<const Tile> tiles = TilesOf(problem).subspan(shared_tiles_[problem]); !tiles.empty();) {
    const auto some = tiles.first(std::min(tiles.size(), kTilesAtOnce));
    tiles = tiles.subspan(some.size());
    std::vector<Buffer> inputs;
    std::vector<TileRows> writes;
    for (const Tile tile : some) {
      std::byte* k = inputs.emplace_back(rig_.Copy(SliceTokens(tensors[0], token, tile.size()))).data();
      std::byte* v = inputs.emplace_back(rig_.Copy(SliceTokens(tensors[1], token, tile.size()))).data();
      for (int layer = 0; layer < options.layers; ++layer) writes.push_back({{k, v}, tile, layer});
      token += tile.size();
    }
    Must(pool_->Append(layouts, writes));
    rig_.Finish();
  }
}

void PagedBatch::StageVariants() {
  const reference::Problem& first = problems_[0];
  std::vector<HeadTerms> terms(batch_.query_heads);
  for (size_t head = 0; head < first.q_scales.size(); ++head) terms[head].q_scale = first.q_scales[head];
  for (size_t head = 0; head < first.slopes.size(); ++head) terms[head].slope = first.slopes[head];
  for (size_t head = 0; head < first.sinks.size(); ++head) terms[head].sink = first.sinks[head];
  if (first.q_scales.size() + first.slopes.size() + first.sinks.size() > 0)
    head_terms_ = rig_.Copy<HeadTerms>(terms);

  if (first.custom_mask.shape.dtype != DType::kBits) return;
  HostTensor mask({DType::kBits, tokens_, 1, first.custom_mask.shape.dim});
  for (size_t i = 0; i < problems_.size(); ++i)
    mask.SetTokens(batch_.entries[i].first_token, problems_[i].custom_mask);
  custom_mask_ = rig_.Copy(mask.view());
}

std::array<HostTensor, 2> PagedBatch::Read(size_t problem, bool as_stored) {
  const PoolShape& shape = pool_->shape();
  const int64_t tokens = problems_[problem].k.shape.tokens;
  std::array tensors{
      HostTensor({as_stored ? shape.key_dtype : shape.dtype, tokens, shape.kv_heads, shape.key_dim()}),
      HostTensor({as_stored ? shape.value_dtype : shape.dtype, tokens, shape.kv_heads, shape.value_dim})};
  const TensorShape k = tensors[0].shape();
  const TensorShape v = tensors[1].shape();
  int64_t token = 0;
  for (std::span<const Tile> tiles = TilesOf(problem); !tiles.empty();) {
    const auto some = tiles.first(std::min(tiles.size(), kTilesAtOnce));
    tiles = tiles.subspan(some.size());
    const Buffer keys = rig_.Poisoned(some.size() * kPageTokens * k.token_bytes());
    const Buffer values = rig_.Poisoned(some.size() * kPageTokens * v.token_bytes());
    std::vector<TileRows> reads;
    int64_t count = 0;
    for (const Tile tile : some) {
      reads.push_back({{keys.data() + count * k.token_bytes(), values.data() + count * v.token_bytes()},
                       tile,
                       shape.layers - 1});
      count += tile.size();
    }
    Must(pool_->Read({LayoutOf(k.dtype, k.dim), LayoutOf(v.dtype, v.dim)}, reads));
    rig_.Finish();
    tensors[0].SetTokens(token, SliceTokens({k, keys.data()}, 0, count));
    tensors[1].SetTokens(token, SliceTokens({v, values.data()}, 0, count));
    token += count;
  }
  return tensors;
}

reference::Problem PagedBatch::Stored(size_t problem) {
  reference::Problem stored = problems_[problem];
  if (stored.k.shape.dtype == pool_->shape().key_dtype && stored.v.shape.dtype == pool_->shape().value_dtype)
    return stored;
  const auto& [k, v] = read_back_.emplace_back(Read(problem, /*as_stored=*/true));
  stored.k = k.view();
  stored.v = v.view();
  return stored;
}

void PagedBatch::SeparateQueries() {
  for (BatchEntry entry : std::exchange(batch_.entries, {})) {
    for (const int32_t end = entry.queries.end; entry.queries.begin < end;
         ++entry.queries.begin, ++entry.first_token) {
      entry.queries.end = entry.queries.begin + 1;
      batch_.entries.push_back(entry);
    }
  }
}

Buffer PagedBatch::Queries() {
  const size_t token_bytes = problems_[0].q.shape.token_bytes();
  Buffer q = rig_.Poisoned(tokens_ * token_bytes);
  std::byte* next = q.data();
  for (const reference::Problem& problem : problems_)
    next = std::copy_n(static_cast<const std::byte*>(problem.q.data), problem.q.shape.bytes(), next);
  return q;
}

CallIo PagedBatch::Call(DType out_dtype) const {
  const reference::Problem& first = problems_[0];
  return {.q = nullptr,
          .out = nullptr,
          .lse = nullptr,
          .scale = static_cast<float>(first.scale),
          .layer = static_cast<int16_t>(pool_->shape().layers - 1),
          .out_dtype = out_dtype,
          .alibi = !first.slopes.empty(),
          .softcap = static_cast<float>(first.softcap),
          .custom_mask_stride = static_cast<uint32_t>(first.custom_mask.shape.token_bytes()),
          .custom_mask = custom_mask_.data(),
          .heads = reinterpret_cast<const HeadTerms*>(head_terms_.data())};
}

TensorShape PagedBatch::out_shape(DType dtype) const {
  return {dtype, tokens_, batch_.query_heads, pool_->shape().value_dim};
}

StateTensors PagedBatch::Attend(DType out_dtype) {
  const TensorShape shape = out_shape(out_dtype);
  const Buffer q = Queries();
  const Buffer out = rig_.Poisoned(shape.bytes());
  const Buffer lse = rig_.Poisoned(shape.rows() * sizeof(float));
  CallIo call = Call(out_dtype);
  call.q = q.data();
  call.out = out.data();
  call.lse = reinterpret_cast<float*>(lse.data());
  Must(pool_->Attend(batch_, {&call, 1}));
  rig_.Finish();
  return Collect(shape, out, lse);
}

PagedBatch::Errors PagedBatch::Compare(const StateTensors& actual, int queries) {
  std::vector<reference::Problem> problems;
  problems.reserve(problems_.size());
  for (size_t i = 0; i < problems_.size(); ++i) problems.push_back(LastQueries(Stored(i), queries));
  const PoolShape& shape = pool_->shape();
  Errors all{reference::ErrorMeter(reference::Yardstick(shape.dtype, shape.key_dtype, shape.value_dtype)), 0};
  std::vector<Errors> errors(problems.size(), all);
  InParallel(problems.size(), [&](size_t i) {
    const reference::State exact = reference::Attend(problems[i]);
    const int64_t count = problems[i].q.shape.tokens;
    const int64_t first = batch_.entries[i].first_token + batch_.entries[i].queries.size() - count;
    errors[i].o.Add(actual.o.tokens(first, count), exact.o);
    errors[i].lse = LseError(actual.lse.tokens(first, count), exact.lse);
  });
  for (const Errors& one : errors) {
    all.o.Add(one.o);
    all.lse = std::max(all.lse, one.lse);
  }
  return all;
}

reference::Problem LastQueries(reference::Problem problem, int count) {
  const auto skipped = static_cast<int32_t>(std::max<int64_t>(0, problem.q.shape.tokens - count));
  problem.q = SliceTokens(problem.q, skipped, problem.q.shape.tokens - skipped);
  problem.custom_mask = SliceTokens(problem.custom_mask, skipped, problem.q.shape.tokens);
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

void InParallel(size_t count, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next = 0;
  const auto take = [&] {
    for (size_t i = next++; i < count; i = next++) work(i);
  };
  std::vector<std::jthread> helpers(std::clamp<size_t>(count, 1, UsableCores()) - 1);
  for (std::jthread& helper : helpers) helper = std::jthread(take);
  take();
}

}  // namespace shardattn::testing
