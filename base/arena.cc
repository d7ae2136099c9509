#include "base/arena.h"

#include <algorithm>
#include <cstring>
#include <iterator>

namespace shardattn {
namespace {

// The widest load that a kernel makes.
constexpr size_t kVectorBytes = 16;

}  // namespace

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  std::swap(arena_, other.arena_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

Buffer::~Buffer() {
  if (arena_) arena_->Free(bytes_);
}

absl::Cord Buffer::ToCord() && {
  const absl::string_view view(reinterpret_cast<const char*>(data()), size());
  return absl::MakeCordFromExternal(view, [owner = std::move(*this)] {});
}

StatusOr<std::shared_ptr<Arena>> Arena::Create(size_t size) {
  ASSIGN_OR_RETURN(Mapping mapping, Mapping::Anonymous(size));
  return Over(std::move(mapping));
}

std::shared_ptr<Arena> Arena::Over(Mapping mapping) {
  const auto owner = std::make_shared<const Mapping>(std::move(mapping));
  return std::make_shared<Arena>(owner->bytes(), owner);
}

Arena::Arena(std::span<std::byte> memory, std::shared_ptr<const void> owner)
    : memory_(memory), owner_(std::move(owner)) {
  free_[0] = memory.size();
  Adopt(memory);
}

StatusOr<Buffer> Arena::Allocate(size_t size) {
  if (size == 0) return Buffer();
  const size_t padded = Padded(size);
  const std::scoped_lock lock(mutex_);
  const auto range = std::ranges::find_if(free_, [&](const auto& free) { return free.second >= padded; });
  if (range == free_.end()) {
    return Error(StatusCode::kResourceExhausted, "no room for ", size, " more bytes of tensors: ", used_,
                 " of the ", memory().size(),
                 " buffer bytes are in use; retry when fewer calls are in flight");
  }
  const auto [offset, free_size] = *range;
  free_.erase(range);
  if (free_size > padded) free_[offset + padded] = free_size - padded;
  used_ += padded;
  return Buffer(shared_from_this(), memory().subspan(offset, size));
}

void Arena::Free(std::span<std::byte> bytes) {
  const size_t offset = bytes.data() - memory().data();
  size_t size = Padded(bytes.size());
  const std::scoped_lock lock(mutex_);
  used_ -= size;
  auto next = free_.lower_bound(offset);
  if (next != free_.end() && next->first == offset + size) {
    size += next->second;
    next = free_.erase(next);
  }
  if (next != free_.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
    std::prev(next)->second += size;
  } else {
    free_.emplace_hint(next, offset, size);
  }
}

StatusOr<Buffer> Arena::Gather(const absl::Cord& bytes) {
  ASSIGN_OR_RETURN(Buffer buffer, Allocate(bytes.size()));
  CopyTo(bytes, buffer.data());
  return buffer;
}

void Arena::Adopt(std::span<const std::byte> memory) {
  const auto start = reinterpret_cast<uintptr_t>(memory.data());
  const std::scoped_lock lock(mutex_);
  reached_[start + memory.size()] = start;
}

void Arena::Disown(std::span<const std::byte> memory) {
  const std::scoped_lock lock(mutex_);
  reached_.erase(reinterpret_cast<uintptr_t>(memory.data()) + memory.size());
}

bool Arena::Reaches(const void* data) const {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const std::shared_lock lock(mutex_);
  const auto range = reached_.upper_bound(address);
  return range != reached_.end() && range->second <= address && address % kVectorBytes == 0;
}

StatusOr<absl::Cord> Arena::Stage(const absl::Cord& bytes) {
  if (const auto flat = bytes.TryFlat(); flat && Reaches(flat->data())) return bytes;
  ASSIGN_OR_RETURN(Buffer buffer, Gather(bytes));
  return std::move(buffer).ToCord();
}

size_t Arena::used() const {
  const std::scoped_lock lock(mutex_);
  return used_;
}

void CopyTo(const absl::Cord& bytes, void* to) {
  auto* next = static_cast<char*>(to);
  for (const absl::string_view chunk : bytes.Chunks()) next = std::ranges::copy(chunk, next).out;
}

const std::byte* FlatData(const absl::Cord& bytes) {
  return reinterpret_cast<const std::byte*>(bytes.TryFlat().value().data());
}

absl::Cord Borrow(const void* data, size_t size) {
  return absl::MakeCordFromExternal({static_cast<const char*>(data), size}, [] {});
}

absl::Cord Share(const void* data, size_t size, std::shared_ptr<const void> owner) {
  return absl::MakeCordFromExternal({static_cast<const char*>(data), size}, [owner = std::move(owner)] {});
}

}  // namespace shardattn
