#include "client/sequence_state.h"

#include <unistd.h>

#include <cstdlib>

#include "absl/strings/escaping.h"

namespace shardattn::client {
namespace {

// From the system, so that a process and its fork do not draw the same.
uint64_t RandomBits() {
  uint64_t bits = 0;
  if (getentropy(&bits, sizeof bits) != 0) std::abort();
  return bits;
}

// Any label gives a valid id: UTF-8, and within the limit on its length.
std::string NewId(const std::string& label) {
  constexpr size_t kMaxLabelBytes = 200;
  return absl::StrCat(absl::CHexEscape(label).substr(0, kMaxLabelBytes), "/",
                      absl::Hex(RandomBits(), absl::kZeroPad16),
                      absl::Hex(RandomBits() >> 32, absl::kZeroPad8));
}

// The random low bits keep two writers that start from one state from choosing the same epoch.
Epoch Raise(Epoch epoch) { return ((epoch >> 32) + 1) << 32 | RandomBits() >> 32; }

}  // namespace

SequenceState::SequenceState(const std::string& label, const CacheSpec& cache)
    : id_(NewId(label)), cache_(cache.name), layers_(cache.layers) {}

int32_t SequenceState::length(int32_t layer) const {
  const std::scoped_lock lock(mutex_);
  return layer >= 0 && layer < std::ssize(layers_) ? layers_[layer].length : 0;
}

Entry SequenceState::Read(int32_t layer, int32_t position, int32_t tokens) const {
  const std::scoped_lock lock(mutex_);
  return {.sequence = id_,
          .length = layers_[layer].length,
          .position = position,
          .tokens = tokens,
          .epoch = layers_[layer].last_epoch};
}

StatusOr<Entry> SequenceState::BeginWrite(int32_t layer_index, int32_t tokens) {
  const std::scoped_lock lock(mutex_);
  Layer& layer = layers_[layer_index];
  if (tokens < 0 || tokens > kMaxPosition - layer.length) {
    return Invalid("cannot add ", tokens, " tokens to the ", layer.length, " of sequence ", Quoted(id_));
  }
  if (std::exchange(layer.writing, true)) {
    return Error(StatusCode::kFailedPrecondition, "layer ", layer_index, " of sequence ", Quoted(id_),
                 " is being written already, by this call or by one in flight");
  }
  return Entry{id_, layer.length + tokens, layer.length, tokens, layer.next_epoch, layer.last_epoch};
}

void SequenceState::EndWrite(int32_t layer_index, int32_t tokens, Outcome outcome) {
  const std::scoped_lock lock(mutex_);
  Layer& layer = layers_[layer_index];
  layer.writing = false;
  if (tokens == 0) return;
  if (outcome == Outcome::kStored) {
    layer.length += tokens;
    layer.last_epoch = layer.next_epoch;
  } else if (outcome == Outcome::kUnknown) {
    // Shards may hold some of these tokens, or get them late. The next write may differ, and must win.
    layer.next_epoch = Raise(layer.next_epoch);
  }
}

}  // namespace shardattn::client
