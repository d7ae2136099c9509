#include "server/shard/attend_job.h"

#include <algorithm>

namespace shardattn {
namespace {

// A call's tensors are in host memory, which a GPU reaches this much more slowly than its own.
constexpr double kHostSlowdown = 64;

// A slice has a multiple of this many queries, so that it fills the kernel's blocks.
constexpr int32_t kSliceQueries = 16;

}  // namespace

AttendJob::AttendJob(const Context& context, std::shared_ptr<PagedCache> cache, const ShardRequest& request)
    : context_(context), cache_(std::move(cache)), request_(request), covered_(request.entries.size()) {
  for (const ShardEntry& entry : request.entries) {
    urgent_ &= entry.queries.size() <= kMaxDecodeTokens;
    for (const Span& write : entry.writes) urgent_ &= write.range.size() <= kMaxDecodeTokens;
  }
  if (!request.q) entry_ = request.entries.size();
}

Status AttendJob::Stage(Arena& arena) {
  if (request_.k && request_.v) {
    ASSIGN_OR_RETURN(k_, arena.Stage(request_.k->bytes));
    ASSIGN_OR_RETURN(v_, arena.Stage(request_.v->bytes));
  }
  if (request_.q) {
    ASSIGN_OR_RETURN(q_, arena.Stage(request_.q->bytes));
    ASSIGN_OR_RETURN(result_,
                     ResultBuffer::Allocate(arena, request_.OutShape(request_.cache), request_.room));
  }
  return absl::OkStatus();
}

bool AttendJob::CanShareLaunch(const AttendJob& other) const {
  const auto heads = [](const ShardRequest& request) { return request.q ? request.q->shape.heads : 0; };
  return cache_ == other.cache_ && heads(request_) == heads(other.request_) &&
         request_.mask == other.request_.mask;
}

void AttendJob::AddWrites(Launch& launch) {
  Fail(context_.Check());
  if (!status_.ok() || std::exchange(written_, true) || !request_.k || !request_.v) return;
  Fail(cache_->CheckWrites(request_));
  if (!status_.ok()) return;

  const std::byte* k = FlatData(k_);
  const std::byte* v = FlatData(v_);
  std::vector<Tile> tiles;
  for (const ShardEntry& entry : request_.entries) {
    for (const Span& write : entry.writes) {
      tiles.clear();
      // An earlier write of this launch may be bound for a slot that has just changed hands.
      if (cache_->Write(entry.sequence, request_.layer, write, tiles)) launch.FlushWrites();
      for (const Tile tile : tiles) {
        launch.writes.push_back({k, v, tile, request_.layer});
        k += tile.size() * request_.k->shape.token_bytes();
        v += tile.size() * request_.v->shape.token_bytes();
      }
    }
  }
  launch.Spend(kHostSlowdown * static_cast<double>(k_.size() + v_.size()) / launch.rates().bytes_per_second);
}

void AttendJob::AddQueries(Launch& launch) {
  if (done() || !request_.q) return;
  launch.batch.query_heads = static_cast<int32_t>(request_.q->shape.heads);
  launch.batch.mask = request_.mask;
  launch.calls.push_back({.q = FlatData(q_),
                          .out = result_.o(),
                          .lse = result_.lse(),
                          .scale = request_.ScaleFor(request_.cache),
                          .layer = static_cast<int16_t>(request_.layer),
                          .out_dtype = request_.OutShape(request_.cache).dtype});
  while (!done() && (launch.seconds_left() > 0 || launch.batch.entries.empty())) {
    const ShardEntry& entry = request_.entries[entry_];
    if (!entry.queries.empty()) Fail(AddSlice(launch, entry));
    if (query_ < entry.queries.size()) return;
    ++entry_;
    query_ = 0;
  }
}

Status AttendJob::AddSlice(Launch& launch, const ShardEntry& entry) {
  std::vector<Tile>& tiles = launch.batch.tiles;
  const auto first_tile = static_cast<int32_t>(tiles.size());
  Spans runs;
  RETURN_IF_ERROR(cache_->Read(entry, request_.layer, runs, tiles));
  if (query_ > 0 && runs != covered_[entry_]) {
    return Error(StatusCode::kAborted, "sequence ", Quoted(entry.sequence),
                 " was written while this call was reading it");
  }
  covered_[entry_] = std::move(runs);

  const CacheSpec& cache = request_.cache;
  const int32_t tile_count = static_cast<int32_t>(tiles.size()) - first_tile;
  const double channels = (tile_count + 1.0) * kPageTokens * (cache.head_dim + cache.value_dim);
  const double read_seconds = 2 * channels * cache.kv_heads / launch.rates().bytes_per_second;
  const double query_seconds =
      2.0 * launch.batch.query_heads *
      (channels / launch.rates().flops_per_second +
       kHostSlowdown * (cache.head_dim + cache.value_dim) / launch.rates().bytes_per_second);
  const double affordable =
      std::max(1.0, std::floor(launch.seconds_left() / query_seconds / kSliceQueries)) * kSliceQueries;
  const auto queries = static_cast<int32_t>(std::min<double>(entry.queries.size() - query_, affordable));
  launch.Spend(std::max(read_seconds, queries * query_seconds));

  const int32_t position = entry.queries.begin + query_;
  launch.batch.entries.push_back({.call = static_cast<int32_t>(launch.calls.size()) - 1,
                                  .first_token = token_,
                                  .queries = {position, position + queries},
                                  .first_tile = first_tile,
                                  .tiles = tile_count});
  query_ += queries;
  token_ += queries;
  return absl::OkStatus();
}

StatusOr<ShardReply> AttendJob::TakeReply() {
  RETURN_IF_ERROR(status_);
  return ShardReply{request_.q ? result_.state() : AttentionState(), std::move(covered_)};
}

}  // namespace shardattn
