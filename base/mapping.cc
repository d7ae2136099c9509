#include "base/mapping.h"

#include <sys/mman.h>

#include <cerrno>

namespace shardattn {

StatusOr<Mapping> Mapping::Anonymous(size_t size) {
  void* data =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, absl::StrCat("cannot map ", size, " bytes"));
  madvise(data, size, MADV_HUGEPAGE);  // Only advice: tensors are streamed, and small pages miss the TLB.
  return Mapping({static_cast<std::byte*>(data), size});
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

}  // namespace shardattn
