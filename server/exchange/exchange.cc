#include "server/exchange/exchange.h"

namespace shardattn {
namespace {

// About what the containers of a merge, or of a part, take.
constexpr size_t kOverheadBytes = 1024;

// A collected merge stays for this long at most.
constexpr Duration kResendTime = std::chrono::seconds(10);

// A copy in one piece: the bytes of a request can be a small part of gRPC's buffers, and would keep them all.
void Detach(Tensor& tensor) {
  std::vector<std::byte> bytes(tensor.bytes.size());
  CopyTo(tensor.bytes, bytes.data());
  tensor.bytes = ToCord(std::move(bytes));
}

size_t BytesOf(const Contribution& contribution) {
  const auto& [key, label, state] = contribution;
  size_t bytes = kOverheadBytes + state.o.bytes.size() + state.lse.bytes.size();
  for (const std::string& part : label.parts) bytes += sizeof(std::string) + part.size();
  for (const Positions& positions : label.covers)
    bytes += sizeof positions + positions.sequence.size() + positions.ranges.size() * sizeof(PositionRange);
  return bytes;
}

Status AboutMerge(const MergeKey& key, const Status& status) {
  if (status.ok()) return status;
  Status named = Error(status.code(), Describe(key), ": ", status.message());
  status.ForEachPayload(
      [&](absl::string_view url, const absl::Cord& payload) { named.SetPayload(url, payload); });
  return named;
}

}  // namespace

Status Exchange::Contribute(Time now, Contribution contribution) {
  RETURN_IF_ERROR(Validate(contribution));
  Detach(contribution.state.o);
  const MergeKey key = contribution.key;
  const std::string name = Describe(key);
  const std::scoped_lock lock(mutex_);
  if (closed_.Contains(name)) return absl::OkStatus();  // A late copy.
  Merge* merge = merges_.Find(name);
  if (merge == nullptr || !merge->Has(contribution.label.part)) {
    ASSIGN_OR_RETURN(merge, Open(name, BytesOf(contribution), now, now + options_.lifetime));
  }
  const Status status = merge->Add(std::move(contribution));
  if (merge->decided()) {
    for (const std::shared_ptr<Waiter>& waiter : merge->waiters) {
      waiter->executor.Post([waiter] { waiter->changed.NotifyAll(); });
    }
  }
  return AboutMerge(key, status);
}

Task<StatusOr<AttentionState>> Exchange::Collect(Context context, const CollectRequest& request) {
  CO_RETURN_IF_ERROR(Validate(request));
  StatusOr<std::vector<AttentionState>> states = co_await Await(context, request);
  CO_RETURN_IF_ERROR(AboutMerge(request.key, states.status()));
  co_return co_await Join(context, *std::move(states), request);
}

Task<StatusOr<std::vector<AttentionState>>> Exchange::Await(Context context, const CollectRequest& request) {
  const std::string name = Describe(request.key);
  std::unique_lock lock(mutex_);
  if (closed_.Contains(name))
    co_return absl::NotFoundError("it has been collected; a key is never used again");
  auto* merge = merges_.Find(name);
  if (merge == nullptr || !merge->decided()) {
    if (waiters_ == options_.max_waiters) {
      co_return Error(StatusCode::kResourceExhausted, options_.max_waiters,
                      " calls are waiting for merges already (a quarter of --max_calls)");
    }
    // While it has a waiter, a merge does not expire.
    const Time now = context.executor->Now();
    CO_ASSIGN_OR_RETURN(merge, Open(name, 0, now, merge != nullptr ? merge->until() : now));
    const auto waiter = merge->waiters.emplace_back(std::make_shared<Waiter>(*context.executor));
    ++waiters_;
    lock.unlock();
    {
      const auto wake = [waiter] { waiter->changed.NotifyAll(); };
      const Executor::Timer timer(*context.executor, context.deadline, wake);
      const Cancellation::Watch watch(*context.cancellation, wake);
      if (context.Check().ok()) co_await waiter->changed.Wait();
    }
    lock.lock();
    --waiters_;
    std::erase(merge->waiters, waiter);
    if (!merge->decided()) co_return Error(context.Check().code(), merge->Lacks());
  }
  StatusOr<std::vector<AttentionState>> states = merge->States(request);
  if (states.ok() && ++merge->collected == merge->consumers()) {
    collected_.push_back(name);
    merges_.Keep(*merge, context.executor->Now() + kResendTime);
  }
  co_return states;
}

Task<StatusOr<AttentionState>> Exchange::Join(Context context, std::vector<AttentionState> states,
                                              const CollectRequest& request) {
  TensorShape shape = states[0].o.shape;
  const DType first = shape.dtype;
  const auto other = [&](const AttentionState& state) { return state.o.shape.dtype != first; };
  if (std::ranges::any_of(states, other)) {
    shape.dtype = DType::kFloat32;
    for (AttentionState& state : states) {
      const MergeSegment alone{shape.tokens, {state}};
      CO_ASSIGN_OR_RETURN(state, co_await merger_.Merge(context, std::span(&alone, 1), shape, Room()));
    }
  }
  shape.dtype = request.out_dtype.value_or(IsFloat(first) ? first : DType::kFloat32);
  const MergeSegment segment{shape.tokens, {states.begin(), states.end()}};
  co_return co_await merger_.Merge(context, std::span(&segment, 1), shape, Room(), request.sinks);
}

void Exchange::Expire(Time now) {
  for (bool more = true; more;) {
    const std::scoped_lock lock(mutex_);
    more = merges_.Expire(now, [&](const std::string& name, const Merge& merge) {
      if (merge.waiters.empty()) Close(name, merge, now);
      return merge.waiters.empty();
    });
    while (!collected_.empty() && merges_.Find(collected_.front()) == nullptr) collected_.pop_front();
  }
}

StatusOr<LeasedMap<Exchange::Merge>::Item*> Exchange::Open(const std::string& key, size_t bytes, Time now,
                                                           Time until) {
  if (merges_.Find(key) == nullptr) bytes += kOverheadBytes;
  for (auto next = collected_.begin(); bytes_ + bytes > options_.max_bytes && next != collected_.end();) {
    const Merge* old = merges_.Find(*next);
    if (old != nullptr && (!old->waiters.empty() || *next == key)) {
      ++next;
      continue;
    }
    if (old != nullptr) Close(*next, *old, now);
    merges_.Erase(*next);
    next = collected_.erase(next);
  }
  if (bytes_ + bytes > options_.max_bytes) {
    return Error(StatusCode::kResourceExhausted, "merges that are not yet collected hold ", bytes_,
                 " of their ", options_.max_bytes, " bytes (--buffer_mib), and this call needs ", bytes);
  }
  auto* merge = merges_.Find(key);
  if (merge == nullptr) merge = &merges_.Add(key, until);
  merges_.Keep(*merge, until);
  merge->bytes += bytes;
  bytes_ += bytes;
  return merge;
}

// One that nobody has had may be sent again from the start.
void Exchange::Close(const std::string& key, const Merge& merge, Time now) {
  bytes_ -= merge.bytes;
  if (merge.collected > 0) closed_.Add(key, now);
}

}  // namespace shardattn
