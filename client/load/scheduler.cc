#include "client/load/scheduler.h"

#include "kernels/types/range.h"

namespace shardattn::load {
namespace {

// One for each connection that blocking calls have.
const int kForkers = ClientOptions().connections;

}  // namespace

Scheduler::Scheduler(const Surroundings& surroundings, Prefixes& prefixes, int32_t slots,
                     std::move_only_function<void(Request&)> ended)
    : surroundings_(surroundings),
      workload_(surroundings.plan.workload),
      recorder_(surroundings.recorder),
      prefixes_(prefixes),
      slots_(slots),
      ended_(std::move(ended)),
      releaser_(1),
      forkers_(workload_.prefixes > 0 ? kForkers : 0) {
  for (int32_t i = 0; i < std::min(slots, workload_.prefill_engines); ++i) {
    idle_prefillers_.push_back(&prefillers_.emplace_back(surroundings, Phase::kPrefill,
                                                         [this](Engine& engine) { Prefilled(engine); }));
  }
  for (int32_t i = 0; i < CeilDiv(slots, workload_.batch); ++i)
    decoders_.push_back({{surroundings, Phase::kDecode, [this, i](Engine&) { Decoded(decoders_[i]); }}});
}

// Requests only move on, from the forkers to the engines to the releaser.
Scheduler::~Scheduler() {
  stopping_ = true;
  forkers_.Drain();
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [this] { return running_engines_ == 0; });
  lock.unlock();
  releaser_.Drain();
}

void Scheduler::Start(Request& request) {
  std::string label = absl::StrCat("load-", request.number);
  if (workload_.prefixes == 0) {
    request.sequences = surroundings_.caches.NewSequences(label);
    return QueuePrompt(request);
  }
  forkers_.Post([this, &request, label = std::move(label)] {
    if (!stopping_) Fail(request, prefixes_.Fork(request, label));
    if (!EndIfOver(request, Now())) QueuePrompt(request);
  });
}

void Scheduler::QueuePrompt(Request& request) {
  std::unique_lock lock(mutex_);
  prompts_.push_back(&request);
  if (idle_prefillers_.empty()) return;
  Engine& engine = *idle_prefillers_.back();
  idle_prefillers_.pop_back();
  ++running_engines_;
  lock.unlock();
  NextPrompt(engine);
}

void Scheduler::NextPrompt(Engine& engine) {
  do {
    const std::scoped_lock lock(mutex_);
    if (prompts_.empty()) {
      idle_prefillers_.push_back(&engine);
      if (--running_engines_ == 0) idle_.notify_all();
      return;
    }
    engine.requests = {prompts_.front()};
    prompts_.pop_front();
  } while (EndIfOver(*engine.requests.front(), Now()));
  NextChunk(engine);
}

void Scheduler::NextChunk(Engine& engine) {
  Request& request = *engine.requests.front();
  request.kept = std::min(workload_.chunk_tokens, request.prompt_end - request.length);
  engine.Step();
}

void Scheduler::Prefilled(Engine& engine) {
  const Time now = Now();
  Request& request = *engine.requests.front();
  if (!request.failed) {
    request.length += request.kept;
    recorder_.prompt_tokens += request.kept;
  }
  const bool whole = request.length == request.prompt_end;
  if (whole) {
    ++recorder_.first_tokens;
    recorder_.AddLatency(Metric::kFirstToken, request.planned, request.last_token = now);
  }
  if (!EndIfOver(request, now)) {
    if (!whole) return NextChunk(engine);
    JoinBatch(request);
  }
  NextPrompt(engine);
}

void Scheduler::JoinBatch(Request& request) {
  Decoder& decoder = decoders_[request.slot / workload_.batch];
  std::unique_lock lock(mutex_);
  decoder.joining.push_back(&request);
  if (std::exchange(decoder.running, true)) return;
  ++running_engines_;
  lock.unlock();
  NextTokens(decoder);
}

void Scheduler::NextTokens(Decoder& decoder) {
  std::vector<Request*>& batch = decoder.engine.requests;
  {
    const std::scoped_lock lock(mutex_);
    batch.append_range(decoder.joining);
    decoder.joining.clear();
    if (batch.empty()) {
      decoder.running = false;
      if (--running_engines_ == 0) idle_.notify_all();
      return;
    }
  }
  for (Request* request : batch) {
    const int32_t most = std::min(1 + workload_.drafts, request->end - request->length);
    request->kept = 1;
    while (request->kept < most && std::bernoulli_distribution(workload_.acceptance)(request->drafting))
      ++request->kept;
    request->rejected = 1 + workload_.drafts - request->kept;
  }
  decoder.engine.Step();
}

void Scheduler::Decoded(Decoder& decoder) {
  const Time now = Now();
  std::erase_if(decoder.engine.requests, [&](Request* request) {
    for (const Sequence& sequence : request->sequences) {
      if (request->rejected > 0 && !request->failed)
        Fail(*request, sequence.Truncate(request->length + request->kept));
    }
    if (!request->failed) {
      request->length += request->kept;
      recorder_.tokens += request->kept;
      recorder_.AddLatency(Metric::kPerToken, std::exchange(request->last_token, now), now, request->kept);
    }
    return EndIfOver(*request, now);
  });
  NextTokens(decoder);
}

bool Scheduler::EndIfOver(Request& request, Time now) {
  if (request.failed) {
    prefixes_.Suspect(request);
  } else if (request.length == request.end) {
    ++recorder_.requests;
    recorder_.AddLatency(Metric::kRequest, request.planned, now);
  } else if (!stopping_) {
    return false;
  }
  const std::scoped_lock lock(mutex_);
  ending_.push_back(&request);
  if (ending_.size() == 1) releaser_.Post([this] { ReleaseEnded(); });
  return true;
}

// Sequences whose release failed go with the next, so that a fault does not leave the cache full.
void Scheduler::ReleaseEnded() {
  std::unique_lock lock(mutex_);
  const std::vector<Request*> requests = std::exchange(ending_, {});
  lock.unlock();
  for (Request* request : requests) unreleased_.push_back(std::move(request->sequences));
  const Status status = surroundings_.caches.Release(unreleased_);
  if (!status.ok()) recorder_.AddFailure(status);
  // The oldest are kept: they hold pages, while those made during an outage hold few or none.
  unreleased_.resize(status.ok() ? 0 : std::min(unreleased_.size(), 2 * slots_));
  for (Request* request : requests) ended_(*request);
}

void Scheduler::Fail(Request& request, const Status& status) {
  if (status.ok()) return;
  recorder_.AddFailure(status);
  request.failed = true;
}

}  // namespace shardattn::load
