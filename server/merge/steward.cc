#include "server/merge/steward.h"

#include "server/merge/move.h"
#include "server/metrics/meters.h"

namespace shardattn {
namespace {

constexpr Duration kPollInterval = std::chrono::milliseconds(500);

// How long a draining shard that is the only one left waits for another, which may just be starting. If one
// has fallen silent without draining, it waits for kPatience.
constexpr Duration kWaitForCompany = std::chrono::seconds(5);

// Erasures in one message. Each has a field for every layer.
constexpr size_t kMaxErasures = 128;

Status Counted(const Context& context, Meters::Moves Meters::* kind, const StatusOr<bool>& moved) {
  if (context.meters != nullptr && !absl::IsNotFound(moved.status()) && moved.value_or(true)) {
    Meters::Moves& moves = context.meters->*kind;
    (moved.ok() ? moves.done : moves.failed).Add();
  }
  return moved.status();
}

}  // namespace

Task<> Steward::Run(Context context) {
  do {
    for (const int shard : shards_.members() - watched_) tasks_.Start(Watch(context, shard));
    for (const std::shared_ptr<KnownCache>& cache : catalog_.Known()) StartChores(context, cache);
  } while ((co_await Sleep(context, kTick)).ok());
  co_await tasks_.Join();
}

void Steward::StartChores(Context context, const std::shared_ptr<KnownCache>& cache) {
  for (bool more = true; more;) {
    const std::scoped_lock lock(cache->mutex);
    more = cache->directory.Expire(context.executor->Now());
  }
  std::unique_lock lock(cache->mutex);
  std::vector<std::string> renewals = std::exchange(cache->chores.renewals, {});
  auto erasures = std::exchange(cache->chores.erasures, {});
  const bool hand_over = !cache->chores.hand_overs.empty();
  lock.unlock();
  if (!renewals.empty()) tasks_.Start(Renew(context, cache->spec.name, std::move(renewals)));
  for (auto& [shard, spans] : erasures) tasks_.Start(Erase(context, cache->spec, shard, std::move(spans)));
  if (hand_over && handing_over_.insert(cache.get()).second) tasks_.Start(HandOver(context, cache));
}

Task<> Steward::Watch(Context context, int shard) {
  const ShardMask self = ShardMask::Of(shard);
  watched_ |= self;
  bool answered = true;
  Time last_hope = context.executor->Now();  // When it, or a shard that could take its tokens, last served.
  while (shards_.members().Has(shard)) {
    const Time now = context.executor->Now();
    const bool alone = (shards_.open() - self).empty();
    if (!alone) last_hope = now;
    const bool all_leave = (shards_.members() - shards_.draining() - self).empty();
    const bool waits = may_grow_ && now < last_hope + (all_leave ? kWaitForCompany : kPatience);
    const Poll poll{.watcher = id_, .stranded = alone && !waits};
    const StatusOr<PollReply> reply = co_await shards_[shard].GetState(context.Within(kLookupTimeout), poll);
    if (reply.ok()) shards_.Polled(shard, *reply);
    if (reply.ok() && reply->state == ShardState::kServing) last_hope = context.executor->Now();
    const Status status = shards_.HeardInLookup(shard, context, reply.status());
    if (std::exchange(answered, status.ok()) && !answered && context.Check().ok() && on_failure_)
      on_failure_(status);
    if (reply.ok() && reply->drain && !being_drained_.Has(shard)) tasks_.Start(Drain(context, shard));
    if (!(co_await Sleep(context, kPollInterval)).ok()) break;
  }
  watched_ = watched_ - self;
}

// One pass. While anything is left, the shard asks for another.
Task<> Steward::Drain(Context context, int shard) {
  being_drained_ |= ShardMask::Of(shard);
  const auto specs = co_await shards_[shard].ListCaches(context.Within(kLookupTimeout));
  Status status = shards_.Heard(shard, specs.status());
  for (size_t i = 0; specs.ok() && i < specs->size(); ++i) {
    const std::shared_ptr<KnownCache> cache = catalog_.Learn((*specs)[i]);
    status.Update(co_await DrainCache(context, shard, *cache));
  }
  if (!status.ok() && context.Check().ok() && on_failure_)
    on_failure_(Error(status.code(), "cannot drain shard ", shards_.name(shard), " yet: ", status.message()));
  being_drained_ = being_drained_ - ShardMask::Of(shard);
}

Task<Status> Steward::DrainCache(Context context, int shard, KnownCache& cache) {
  const ShardMask self = ShardMask::Of(shard);
  const Phase phase = shards_.For(Phase::kDecode).Has(shard) ? Phase::kDecode : Phase::kPrefill;
  Status failure;
  for (std::string after;;) {
    const auto listed =
        co_await shards_[shard].ListSequences(context.Within(kLookupTimeout), cache.spec.name, after);
    CO_RETURN_IF_ERROR(shards_.Heard(shard, listed.status()));
    if (listed->empty()) co_return failure;
    after = listed->back().id;
    for (const SequenceSummary& sequence : *listed) {
      // Shards of its own role first.
      const ShardMask others = shards_.open() - self;
      Status status = absl::UnavailableError("no other shard is serving");
      for (const ShardMask to : {others & shards_.For(phase), others - shards_.For(phase)}) {
        if (status.ok() || to.empty()) continue;
        status = Counted(context, &Meters::drains,
                         co_await MoveFrom(context, shards_, cache, sequence.id, shard, to));
      }
      if (!absl::IsNotFound(status)) failure.Update(status);  // Otherwise it was released.
      if (!context.Check().ok() || !shards_.reachable().Has(shard) || shards_.serving().Has(shard))
        co_return failure;
    }
  }
}

Task<> Steward::Renew(Context context, std::string cache, std::vector<std::string> sequences) {
  Sequences calls(catalog_);
  (co_await calls.Renew(context, cache, sequences)).IgnoreError();
}

// If it fails, the tokens show up again in the next refresh.
Task<> Steward::Erase(Context context, CacheSpec cache, int shard, std::map<std::string, LayerSpans> spans) {
  while (!spans.empty() && shards_.reachable().Has(shard)) {
    std::vector<Erasure> erasures;
    while (!spans.empty() && erasures.size() < kMaxErasures) {
      auto node = spans.extract(spans.begin());
      erasures.push_back({std::move(node.key()), std::move(node.mapped())});
    }
    const Status status = co_await shards_[shard].Erase(context.Within(kLookupTimeout), cache, erasures);
    shards_.HeardInLookup(shard, context, status).IgnoreError();
  }
}

// One at a time, so that the second of two forks finds the pages of the first. One that fails leaves the
// sequence where it is, which only makes its calls slower.
Task<> Steward::HandOver(Context context, std::shared_ptr<KnownCache> cache) {
  while (context.Check().ok()) {
    std::unique_lock lock(cache->mutex);
    if (cache->chores.hand_overs.empty()) break;
    const std::pair<std::string, int> job = std::move(cache->chores.hand_overs.front());
    cache->chores.hand_overs.pop_front();
    const ShardMask to = ShardMask::Of(job.second) & shards_.open();
    const Whereabouts& where = cache->directory[job.first];
    if (where.hand_over_at == Time::max()) continue;
    const ShardMask from = where.ShardsWith() - shards_.For(Phase::kDecode) - to;
    lock.unlock();
    for (const int source : to.empty() ? to : from & shards_.reachable())
      Counted(context, &Meters::hand_overs,
              co_await MoveFrom(context, shards_, *cache, job.first, source, to, /*max_tries=*/2))
          .IgnoreError();
  }
  handing_over_.erase(cache.get());
}

}  // namespace shardattn
