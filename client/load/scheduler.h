#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <vector>

#include "client/load/engine.h"
#include "client/load/prefixes.h"
#include "client/load/workers.h"

namespace shardattn::load {

// Takes requests through their lives: the fork of a prefix, prefill on an engine of their own, decode in a
// batch that they join and leave between steps, and release. Thread-safe.
class Scheduler {
 public:
  // Each request has one of `slots`, and neighbouring slots decode together. `ended` gets each request back,
  // once its sequences are released.
  Scheduler(const Surroundings& surroundings, Prefixes& prefixes, int32_t slots,
            std::move_only_function<void(Request&)> ended);

  // Ends every request after its step in progress, and waits for that.
  ~Scheduler();

  // The request stays where it is until it has ended.
  void Start(Request& request);

 private:
  struct Decoder {
    Engine engine;
    std::vector<Request*> joining = {};
    bool running = false;
  };

  void QueuePrompt(Request& request);
  void NextPrompt(Engine& engine);
  void NextChunk(Engine& engine);
  void Prefilled(Engine& engine);

  void JoinBatch(Request& request);
  void NextTokens(Decoder& decoder);
  void Decoded(Decoder& decoder);

  // Ends the request if it has nothing more to do. Returns whether it did.
  bool EndIfOver(Request& request, Time now);
  void ReleaseEnded();
  void Fail(Request& request, const Status& status);

  const Surroundings surroundings_;
  const Workload& workload_;
  Recorder& recorder_;
  Prefixes& prefixes_;
  const size_t slots_;
  std::move_only_function<void(Request&)> ended_;
  std::atomic<bool> stopping_ = false;
  std::deque<Engine> prefillers_;
  std::deque<Decoder> decoders_;

  std::mutex mutex_;
  std::condition_variable idle_;
  int running_engines_ = 0;
  std::deque<Request*> prompts_;
  std::vector<Engine*> idle_prefillers_;
  std::vector<Request*> ending_;

  std::vector<Sequences> unreleased_;  // Only `releaser_` uses it.
  Workers releaser_;
  Workers forkers_;
};

}  // namespace shardattn::load
