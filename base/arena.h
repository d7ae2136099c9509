// A fixed budget of memory for the tensors of calls in flight.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/strings/cord.h"
#include "base/mapping.h"
#include "base/mutex.h"
#include "base/status.h"

namespace shardattn {

class Arena;

// Bytes lent by an arena. They go back when the buffer, or the last cord made of it, is destroyed.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept = default;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  std::byte* data() const { return bytes_.data(); }
  size_t size() const { return bytes_.size(); }

  // Copies nothing.
  absl::Cord ToCord() &&;

 private:
  friend Arena;
  Buffer(std::shared_ptr<Arena> arena, std::span<std::byte> bytes)
      : arena_(std::move(arena)), bytes_(bytes) {}

  std::shared_ptr<Arena> arena_;
  std::span<std::byte> bytes_;
};

// Deals out one range of memory, lowest address first, so that a light load keeps reusing the same cache
// lines. Lives until its last buffer is gone. Thread-safe.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  static constexpr size_t kAlignment = 256;
  static size_t Padded(size_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

  static StatusOr<std::shared_ptr<Arena>> Create(size_t size);
  static std::shared_ptr<Arena> Over(Mapping mapping);

  // `owner` keeps `memory` alive. The arena itself never touches it.
  Arena(std::span<std::byte> memory, std::shared_ptr<const void> owner);

  // RESOURCE_EXHAUSTED if there is no room now.
  StatusOr<Buffer> Allocate(size_t size);

  // A copy of `bytes` in one piece.
  StatusOr<Buffer> Gather(const absl::Cord& bytes);

  // Counts other memory as good as the arena's own, until Disown(): its device can reach that too.
  void Adopt(std::span<const std::byte> memory);
  void Disown(std::span<const std::byte> memory);

  // Whether `data` is aligned for a kernel, and in the arena or in memory that it has adopted.
  bool Reaches(const void* data) const;

  // The same bytes in one piece that the arena Reaches(): `bytes` itself if it already is one, or else a
  // copy.
  StatusOr<absl::Cord> Stage(const absl::Cord& bytes);

  std::span<std::byte> memory() const { return memory_; }
  size_t used() const;

 private:
  friend Buffer;
  void Free(std::span<std::byte> bytes);

  const std::span<std::byte> memory_;
  const std::shared_ptr<const void> owner_;
  mutable Mutex mutex_;
  absl::btree_map<size_t, size_t> free_;  // Offset to size. No two ranges touch.
  size_t used_ = 0;
  absl::btree_map<uintptr_t, uintptr_t> reached_;  // End to start.
};

// Copies all of `bytes` to `to`.
void CopyTo(const absl::Cord& bytes, void* to);

// The first byte of a cord that is in one piece, such as the result of Arena::Stage().
const std::byte* FlatData(const absl::Cord& bytes);

// A cord that refers to memory which the caller keeps alive.
absl::Cord Borrow(const void* data, size_t size);

// A cord that refers to memory and keeps its `owner` alive.
absl::Cord Share(const void* data, size_t size, std::shared_ptr<const void> owner);

template <class T>
absl::Cord ToCord(std::vector<T> values) {
  auto owner = std::make_shared<const std::vector<T>>(std::move(values));
  return Share(owner->data(), owner->size() * sizeof(T), owner);
}

}  // namespace shardattn
