#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "model/requests.h"

namespace shardattn::client {

// The caller's side of the protocol for one sequence: only it knows how long the sequence is, and which
// writes it was told had succeeded. Thread-safe.
class SequenceState {
 public:
  SequenceState(const std::string& label, const CacheSpec& cache);

  const std::string& id() const { return id_; }
  bool BelongsTo(const CacheSpec& cache) const {
    return cache.name == cache_ && cache.layers == std::ssize(layers_);
  }

  // 0 for a layer that the cache lacks.
  int32_t length(int32_t layer) const;

  // For these, `layer` is one that the cache has.
  Entry Read(int32_t layer, int32_t position, int32_t tokens) const;

  // If it succeeds, EndWrite() must follow.
  StatusOr<Entry> BeginWrite(int32_t layer, int32_t tokens);

  enum class Outcome : uint8_t { kStored, kUnknown, kNotSent };
  void EndWrite(int32_t layer, int32_t tokens, Outcome outcome);

 private:
  struct Layer {
    int32_t length = 0;
    Epoch last_epoch = 0;  // Of the last token.
    Epoch next_epoch = 0;  // For the next write.
    bool writing = false;
  };

  const std::string id_;
  const std::string cache_;
  mutable std::mutex mutex_;
  std::vector<Layer> layers_;
};

}  // namespace shardattn::client
