#include "base/mapping.h"

#include <sys/mman.h>

#include <cerrno>

namespace shardattn {

StatusOr<Mapping> Mapping::Anonymous(size_t size) {
  return Map(size, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
}

StatusOr<Mapping> Mapping::Shared(int descriptor, size_t size) { return Map(size, MAP_SHARED, descriptor); }

StatusOr<Mapping> Mapping::Map(size_t size, int flags, int descriptor) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, absl::StrCat("cannot map ", size, " bytes"));
  madvise(data, size, MADV_HUGEPAGE);  // Only advice: tensors are streamed, and small pages miss the TLB.
  return Mapping({static_cast<std::byte*>(data), size});
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

}  // namespace shardattn
