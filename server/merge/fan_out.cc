#include "server/merge/fan_out.h"

#include <algorithm>
#include <map>

#include "server/merge/coverage.h"

namespace shardattn {

void FanOut::TokenRuns::Add(int64_t first, int64_t count) {
  if (!runs_.empty() && runs_.back().first + runs_.back().second == first) {
    runs_.back().second += count;
  } else {
    runs_.emplace_back(first, count);
  }
  tokens_ += count;
}

std::optional<Tensor> FanOut::TokenRuns::CutFrom(const std::optional<Tensor>& tensor) const {
  if (runs_.empty() || !tensor) return std::nullopt;
  if (tokens_ == tensor->shape.tokens) return tensor;
  Tensor cut;
  for (const auto& [first, count] : runs_) cut.Append(tensor->Slice(first, count));
  return cut;
}

Status FanOut::Route(Placer placer, Time now) {
  entries_.reserve(request_.entries.size());
  {
    const std::shared_lock lock(cache_.mutex);
    int64_t token = 0;
    for (const Entry& entry : request_.entries) {
      entries_.emplace_back().tokens = entry.tokens;
      if (entry.tokens == 0) continue;
      RETURN_IF_ERROR(RouteEntry(entry, token, placer, now));
      needs_merge_ |= entries_.back().parts.size() != 1;
      token += entry.tokens;
    }
  }
  // A kernel and a merge round a sink differently, and which of them adds it must not depend on the batch.
  needs_merge_ |= cache_.spec.deterministic && !request_.scoring.sinks.empty();
  FillRequests();
  return absl::OkStatus();
}

Status FanOut::RouteEntry(const Entry& entry, int64_t first_token, Placer& placer, Time now) {
  const bool writes = request_.k.has_value();
  const Whereabouts& where = cache_.directory[entry.sequence];
  RoutedEntry& routed = entries_.back();
  routed.lease = entry.lease.value_or(where.lease);
  Whereabouts::Location location;
  const PositionRange visible = reads() ? request_.Visible(entry) : PositionRange();
  if (!visible.empty()) {
    const Tip tip = writes ? Tip{entry.position, entry.previous_epoch} : Tip{entry.length, entry.epoch};
    location = where.Locate(shards_.reachable(), request_.layer, tip, visible);
    if (!location.missing.empty()) missing_.push_back({entry.sequence, request_.layer, location.missing});

    // Where the mask hides the last token, the caller's epoch reaches the last visible one through the
    // directory's chain. A chain that was ever true stays true, as an epoch stands for all tokens before it.
    routed.visible = visible;
    routed.last_epoch =
        visible.end < entry.length && !location.runs.empty() ? location.runs.back().span.epoch : entry.epoch;
  }

  if (writes) {
    RETURN_IF_ERROR(About(entry.sequence,
                          where.CheckWrite(request_.layer, {entry.range(), entry.epoch, entry.previous_epoch},
                                           request_.resend)));
    if (!placer.Place(entry, request_.layer, request_.phase, where, location.runs)) {
      return Error(StatusCode::kResourceExhausted, "cache ", Quoted(cache_.spec.name),
                   " is full: with max_tokens ", cache_.spec.max_tokens, ", no shard has room for positions ",
                   Describe({entry.range()}), " of sequence ", Quoted(entry.sequence), "; release sequences");
    }
    routed.last_written = location.runs.back().shard;
    has_chores_ |= cache_.spec.keep_tokens > 0 || WantsHandOver(entry, where, now);
  }
  has_chores_ |= now >= where.renew_at;

  for (const auto& [shard, span] : location.runs) {
    ShardEntry& part = EntryOn(shard, entry, first_token);
    if (writes && span.range.begin >= entry.position) {
      part.writes.push_back(span);
      part.lease = routed.lease;
      part.free_before = request_.FreeBefore(entry, cache_.spec);
      std::ranges::find(calls_, shard, &ShardCall::shard)
          ->writes.Add(first_token + span.range.begin - entry.position, span.range.size());
    }
    if (!reads()) continue;
    if (!part.keys.empty() && part.keys.back().end == span.range.begin) {
      part.keys.back().end = span.range.end;
    } else {
      part.keys.push_back(span.range);
    }
  }
  return absl::OkStatus();
}

// After a decode step, so never before the first token.
bool FanOut::WantsHandOver(const Entry& entry, const Whereabouts& where, Time now) const {
  return request_.layer == 0 && entry.length <= hand_over_tokens_ && now >= where.hand_over_at &&
         entry.PhaseGiven(request_.phase) == Phase::kDecode && !cache_.spec.deterministic &&
         !(where.ShardsWith(0) - shards_.For(Phase::kDecode)).empty();
}

ShardEntry& FanOut::EntryOn(int shard, const Entry& entry, int64_t first_token) {
  const size_t index = std::ranges::find(calls_, shard, &ShardCall::shard) - calls_.begin();
  if (index == calls_.size()) {
    calls_.push_back({.shard = shard});
    calls_.back().request.entries.reserve(request_.entries.size() + 1 - entries_.size());
  }
  ShardCall& call = calls_[index];
  auto& parts = entries_.back().parts;
  if (!std::ranges::contains(parts, index, &Part::call)) {
    parts.push_back({index, call.request.entries.size(), call.queries.tokens()});
    call.request.entries.push_back({.sequence = entry.sequence,
                                    .queries = request_.q ? entry.range() : PositionRange(),
                                    .custom = entry.custom});
    if (request_.q) call.queries.Add(first_token, entry.tokens);
  }
  return call.request.entries.back();
}

void FanOut::FillRequests() {
  DType dtype = request_.q ? request_.OutShape(cache_.spec).dtype : DType::kFloat32;
  // For a 16-bit result, int16 states add no error that shows and are half the size of fp32 ones.
  // But merging an fp32 state alone changes no bit, so it is the same beside an entry that needs a merge.
  if (needs_merge_ && IsHalf(dtype))
    dtype = cache_.spec.deterministic ? DType::kFloat32 : DType::kScaledInt16;
  for (ShardCall& call : calls_) {
    ShardRequest& request = call.request;
    request.cache = cache_.spec;
    request.layer = request_.layer;
    request.q = call.queries.CutFrom(request_.q);
    request.k = call.writes.CutFrom(request_.k);
    request.v = call.writes.CutFrom(request_.v);
    request.resend = request_.resend;
    request.k_scales = request_.k_scales;
    request.v_scales = request_.v_scales;
    request.scoring = request_.scoring;
    if (needs_merge_) request.scoring.sinks.clear();  // The merge adds them, once.
    request.custom_mask = call.queries.CutFrom(request_.custom_mask);
    request.fetch = request_.fetch;
    request.out_dtype = dtype;
    if (!needs_merge_ && calls_.size() == 1) request.room = request_.room;
  }
}

Task<Status> FanOut::Run(Context context) {
  TaskGroup group;
  for (ShardCall& call : calls_)
    group.Start(StoreResult(shards_[call.shard].Attend(context, call.request), call.reply));
  co_await group.Join();

  Status failure;
  for (const ShardCall& call : calls_) {
    const Status status = shards_.Heard(call.shard, CheckReply(call));
    if (absl::IsResourceExhausted(status)) refused_ |= ShardMask::Of(call.shard);
    // A call is tried again as a resend, which must not hide another shard's refusal.
    if (!status.ok() && (failure.ok() || MayPass(failure))) failure = Failure(call, status);
    if (status.ok() && call.request.k) Record(call, context.executor->Now());
  }
  co_return failure.ok() && reads() ? CheckCoverage() : failure;
}

void FanOut::Record(const ShardCall& call, Time now) {
  const std::scoped_lock lock(cache_.mutex);
  for (const ShardEntry& entry : call.request.entries) {
    if (entry.writes.empty()) continue;
    Whereabouts& where = cache_.directory.Add(entry.sequence, entry.lease, now);
    if (where.holders().empty()) cache_.directory.Renewed(entry.sequence, now);
    where.Record(call.shard, request_.layer, entry.writes);
    if (entry.free_before > 0)
      where.Erase(call.shard, request_.layer, {{{0, entry.free_before}, entry.writes[0].epoch}});
  }
}

void FanOut::LeaveChores(Time now) {
  constexpr Duration kBetweenHandOvers = std::chrono::seconds(5);
  if (!has_chores_) return;
  const std::scoped_lock lock(cache_.mutex);
  Chores& chores = cache_.chores;
  for (size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = request_.entries[i];
    Whereabouts* where = cache_.directory.Find(entry.sequence);
    if (where == nullptr) continue;
    if (now >= where->renew_at && chores.renewals.size() < Chores::kMaxCount) {
      chores.renewals.push_back(entry.sequence);
      cache_.directory.Renewed(entry.sequence, now);
    }
    const int written = entries_[i].last_written;
    if (written < 0) continue;
    if (WantsHandOver(entry, *where, now) && shards_.For(Phase::kDecode).Has(written) &&
        chores.hand_overs.size() < Chores::kMaxCount) {
      chores.hand_overs.emplace_back(entry.sequence, written);
      where->hand_over_at = now + kBetweenHandOvers;
    }
    // The shards that were written have let their own old tokens go.
    const Spans old = {{{0, request_.FreeBefore(entry, cache_.spec)}, entry.epoch}};
    for (const int shard : old[0].range.empty() ? ShardMask() : where->ShardsWith(request_.layer)) {
      if (!where->Erase(shard, request_.layer, old)) continue;
      LayerSpans& layers = chores.erasures[shard][entry.sequence];
      layers.resize(cache_.spec.layers);
      layers[request_.layer] = old;
    }
  }
}

Status FanOut::CheckReply(const ShardCall& call) const {
  RETURN_IF_ERROR(call.reply.status());
  if (!reads()) return absl::OkStatus();
  const ShardReply& reply = *call.reply;
  bool whole = reply.covered.size() == call.request.entries.size();
  if (request_.q) {
    const TensorShape shape = call.request.OutShape(cache_.spec);
    whole = whole && reply.state.o.Is(shape) && reply.state.lse.Is(LseShape(shape));
  } else if (whole) {
    int64_t tokens = 0;
    for (const Span& span : reply.covered[0]) tokens += int64_t{span.range.end} - span.range.begin;
    const auto [k, v] = cache_.spec.FetchShapes(*request_.fetch, tokens);
    whole = reply.tokens.k.Is(k) && reply.tokens.v.Is(v);
  }
  return whole ? absl::OkStatus() : absl::InternalError("its reply is cut short or has the wrong shape");
}

Status FanOut::Failure(const ShardCall& call, const Status& status) const {
  if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status) && !absl::IsInternal(status))
    return status;
  std::vector<MissingTokens> missing;
  for (const ShardEntry& entry : call.request.entries) {
    missing.push_back({entry.sequence, request_.layer, entry.keys});
    if (reads()) continue;
    for (const Span& write : entry.writes) missing.back().positions.push_back(write.range);
  }
  return MissingError(status.code(), missing, status.message());
}

Status FanOut::CheckCoverage() {
  std::vector<Span> covered;
  for (size_t i = 0; i < entries_.size(); ++i) {
    covered.clear();
    for (const Part& part : entries_[i].parts) {
      const Spans& spans = calls_[part.call].reply->covered[part.entry];
      covered.append_range(spans);
    }
    const std::string& sequence = request_.entries[i].sequence;
    StatusOr<PositionRanges> missing = Uncovered(entries_[i].visible, entries_[i].last_epoch, covered);
    RETURN_IF_ERROR(About(sequence, missing.status()));
    if (!missing->empty()) missing_.push_back({sequence, request_.layer, *std::move(missing)});
  }
  return absl::OkStatus();
}

Task<StatusOr<AttentionState>> FanOut::Join(Context context, Merger& merger) const {
  if (!needs_merge_ && calls_.size() == 1) co_return calls_[0].reply->state;

  // Neighbouring entries with the same shards in the same order are also neighbours in those shards' states.
  std::vector<MergeSegment> segments;
  for (auto first = entries_.begin(); first != entries_.end();) {
    MergeSegment segment{0, {}};
    auto next = first;
    for (; next != entries_.end() &&
           std::ranges::equal(next->parts, first->parts, {}, &Part::call, &Part::call);
         ++next) {
      segment.tokens += next->tokens;
    }
    for (const Part& part : first->parts)
      segment.states.push_back(calls_[part.call].reply->state.Slice(part.first_token, segment.tokens));
    if (segment.tokens > 0) segments.push_back(std::move(segment));
    first = next;
  }

  const TensorShape shape = request_.OutShape(cache_.spec);
  if (needs_merge_ || segments.empty())
    co_return co_await merger.Merge(context, segments, shape, request_.room, request_.scoring.sinks,
                                    /*on_cpu=*/cache_.spec.deterministic);
  AttentionState state;
  for (const MergeSegment& segment : segments) state.Append(segment.states[0]);
  co_return state;
}

KeysValues FanOut::Gather() const {
  std::map<int32_t, KeysValues> runs;
  for (const ShardCall& call : calls_) {
    int64_t token = 0;
    for (const Span& span : call.reply->covered[0]) {
      runs[span.range.begin] = call.reply->tokens.Slice(token, span.range.size());
      token += span.range.size();
    }
  }
  const auto [k, v] = cache_.spec.FetchShapes(*request_.fetch, 0);
  KeysValues tokens{{k, {}}, {v, {}}};
  for (const auto& [begin, run] : runs) tokens.Append(run);
  return tokens;
}

}  // namespace shardattn
