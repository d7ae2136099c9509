#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "base/status.h"

namespace shardattn {

// Owns a page-aligned range of mapped memory.
class Mapping {
 public:
  // Zeroed memory that takes up RAM only once it is touched.
  static StatusOr<Mapping> Anonymous(size_t size);

  // The start of a file, shared with others who map it.
  static StatusOr<Mapping> Shared(int descriptor, size_t size);

  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&&) = delete;
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  explicit Mapping(std::span<std::byte> bytes) : bytes_(bytes) {}

  static StatusOr<Mapping> Map(size_t size, int flags, int descriptor);

  std::span<std::byte> bytes_;
};

}  // namespace shardattn
