#pragma once

#include <vector>

#include "client/load/recorder.h"
#include "client/load/request.h"
#include "client/load/verifier.h"

namespace shardattn::load {

// What the engines of a point share.
struct Surroundings {
  const Plan& plan;
  const Trace& trace;
  const Caches& caches;
  Recorder& recorder;
  Verifier& verifier;
};

// Takes a batch through the model's layers as an orchestrator would, each call starting where the last ended.
// It has no thread, and never blocks.
class Engine {
 public:
  // `done` runs after each step, on one of the client's threads, and may start the next.
  Engine(const Surroundings& surroundings, Phase phase, std::move_only_function<void(Engine&)> done);

  // Sends each request's `kept` and `rejected` tokens. A request whose call fails is marked, and the others
  // go on.
  void Step();

  // Not to be touched during a step.
  std::vector<Request*> requests;

 private:
  void Call();
  Qkv Inputs(int64_t tokens);
  void Answered(const Status& status);
  void SubmitAnswers();
  void MarkFailed(const Status& status);

  const Surroundings surroundings_;
  const Phase phase_;
  const bool attends_;
  std::move_only_function<void(Engine&)> done_;
  std::vector<CallOptions> options_;  // For each cache.

  // Of the call in flight.
  int32_t layer_ = 0;
  Time sent_;
  std::vector<Request*> live_;
  std::vector<BatchItem> batch_;

  // They grow to the largest batch, and are used again.
  HostTensor q_;
  HostTensor k_;
  HostTensor v_;
  HostTensor out_;
  size_t sample_turn_ = 0;
};

}  // namespace shardattn::load
