#include "proto/wire/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <filesystem>
#include <vector>

#include "absl/random/random.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace shardattn::wire {
namespace {

// A region that shrank would crash whoever touched its end.
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

std::string FileName(uint64_t token) { return absl::StrCat("shardattn-", token); }

}  // namespace

// An offer is "<process> <descriptor> <token>". The token is in the file's name, which proves to the caller
// that the process is the server, and not one with the same number on the caller's own machine.
StatusOr<Region> Region::Create() {
  const auto token = absl::Uniform<uint64_t>(absl::BitGen());
  Descriptor file(memfd_create(FileName(token).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (file.get() < 0 || ftruncate(file.get(), kRegionBytes) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, kSeals) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create shared memory");
  }
  ASSIGN_OR_RETURN(Mapping mapping, Mapping::Shared(file.get(), kRegionBytes));
  std::string offer = absl::StrCat(getpid(), " ", file.get(), " ", token);
  return Region{std::move(file), std::move(mapping), std::move(offer)};
}

StatusOr<Mapping> OpenRegion(absl::string_view offer) {
  const std::vector<absl::string_view> words = absl::StrSplit(offer, ' ');
  uint64_t numbers[3];
  for (size_t i = 0; i < 3; ++i) {
    if (words.size() != 3 || !absl::SimpleAtoi(words[i], &numbers[i]))
      return Invalid("the offer of shared memory is malformed");
  }
  const std::string path = absl::StrCat("/proc/", numbers[0], "/fd/", numbers[1]);
  std::error_code error;
  if (std::filesystem::read_symlink(path, error) !=
      absl::StrCat("/memfd:", FileName(numbers[2]), " (deleted)")) {
    return absl::FailedPreconditionError("the server is not a process of this user on this host");
  }
  const Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  struct stat status{};
  if (fstat(file.get(), &status) != 0 || status.st_uid != geteuid() || status.st_size != kRegionBytes ||
      (fcntl(file.get(), F_GET_SEALS) & kSeals) != kSeals) {
    return absl::FailedPreconditionError("the offered memory is not a sealed region of this user");
  }
  return Mapping::Shared(file.get(), kRegionBytes);
}

}  // namespace shardattn::wire
