#include "client/load/engine.h"

#include <algorithm>

namespace shardattn::load {
namespace {

void Grow(HostTensor& tensor, TensorShape shape, int64_t tokens) {
  shape.tokens = tokens;
  if (tensor.shape().tokens < tokens) tensor = HostTensor(shape);
}

}  // namespace

Engine::Engine(const Surroundings& surroundings, Phase phase, std::move_only_function<void(Engine&)> done)
    : surroundings_(surroundings),
      phase_(phase),
      attends_(phase == Phase::kDecode || !surroundings.plan.workload.append_prompts),
      done_(std::move(done)) {
  for (const Caches::Route& route : surroundings.caches.routes()) {
    if (route.cache < options_.size()) continue;
    options_.push_back(attends_ ? route.options : CallOptions());
    options_.back().phase = phase;
  }
}

void Engine::Step() {
  layer_ = 0;
  live_ = requests;
  Call();
}

void Engine::Call() {
  const Model& model = surroundings_.trace.model();
  if (layer_ == model.layers || live_.empty()) return done_(*this);
  const Caches::Route& route = surroundings_.caches.routes()[layer_];
  batch_.clear();
  int64_t tokens = 0;
  for (const Request* request : live_) {
    // With the position the client refuses a sequence whose length is not what the checks take it to be.
    batch_.push_back({&request->sequences[route.cache], request->kept + request->rejected, request->length});
    tokens += batch_.back().tokens;
  }
  const Qkv inputs = Inputs(tokens);
  Tensors tensors{.k = inputs.k, .v = inputs.Values()};
  if (attends_) {
    const TensorShape shape{model.dtype, tokens, model.heads, model.value_dim};
    Grow(out_, shape, tokens);
    tensors.q = inputs.q;
    tensors.out = {shape, out_.mutable_view().data};
  }
  sent_ = Now();
  surroundings_.caches.driven(route.cache)
      .AttendAsync(route.layer, batch_, tensors, options_[route.cache],
                   [this](const Status& status) { Answered(status); });
}

Qkv Engine::Inputs(int64_t tokens) {
  const Trace& trace = surroundings_.trace;
  const auto kept = [&](const Request& request) {
    return trace.Tokens(layer_, request.content.shift, request.length, request.kept);
  };
  const Qkv first = kept(*live_.front());
  if (first.k.shape.tokens == tokens) return first;

  Grow(q_, first.q.shape, tokens);
  Grow(k_, first.k.shape, tokens);
  Grow(v_, first.v.shape, tokens);
  int64_t filled = 0;
  const auto add = [&](const Qkv& part) {
    q_.SetTokens(filled, part.q);
    k_.SetTokens(filled, part.k);
    v_.SetTokens(filled, part.v);
    filled += part.k.shape.tokens;
  };
  for (const Request* request : live_) {
    add(kept(*request));
    // Rejected drafts differ from what will take their place, so that one left behind makes answers wrong.
    for (int32_t i = 0; i < request->rejected; ++i)
      add(trace.Tokens(layer_, request->content.shift + trace.period() / 2,
                       request->length + request->kept + i, 1));
  }
  return {q_.tokens(0, tokens), k_.tokens(0, tokens), v_.tokens(0, tokens)};
}

void Engine::Answered(const Status& status) {
  if (!status.ok()) {
    MarkFailed(status);
    return Call();
  }
  const Time now = Now();
  ++surroundings_.recorder.calls;
  surroundings_.recorder.AddLatency(phase_ == Phase::kDecode ? Metric::kDecodeCall : Metric::kPrefillCall,
                                    sent_, now);
  if (attends_ && surroundings_.verifier.Wants(phase_, now)) SubmitAnswers();
  ++layer_;
  Call();
}

void Engine::SubmitAnswers() {
  const size_t chosen = sample_turn_++ % live_.size();
  int64_t first = 0;
  for (size_t i = 0; i < live_.size(); first += batch_[i++].tokens) {
    if (i == chosen || surroundings_.plan.verification.all)
      surroundings_.verifier.Submit(phase_, *live_[i], layer_, out_.tokens(first, live_[i]->kept));
  }
}

// A failed call leaves its sequences as they were, so those that the error does not name can try again.
void Engine::MarkFailed(const Status& status) {
  surroundings_.recorder.AddFailure(status);
  bool named = false;
  for (const MissingTokens& missing : GetMissing(status)) {
    for (size_t i = 0; i < live_.size(); ++i) {
      if (batch_[i].sequence->id() == missing.sequence) named = live_[i]->failed = true;
    }
  }
  for (Request* request : live_) request->failed |= !named || !surroundings_.plan.keep_going;
  std::erase_if(live_, [](const Request* request) { return request->failed; });
}

}  // namespace shardattn::load
