#pragma once

#include <fcntl.h>

#include "tests/support/folder.h"
#include "tests/support/servers.h"

namespace shardattn::testing {

using Flags = std::vector<std::string>;

inline Flags operator+(Flags flags, const Flags& more) {
  flags.append_range(more);
  return flags;
}

// A server whose standard error the test can read. It has started when the constructor returns.
class LoggedServer {
 public:
  explicit LoggedServer(const Flags& flags = {}) {
    const Descriptor own(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0));
    const Descriptor file(open(folder_.Write("log", "").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
    dup2(file.get(), STDERR_FILENO);
    server_.emplace(Flags{"--log_level=info", "--loops=1"} + flags);
    dup2(own.get(), STDERR_FILENO);
    if (!server_->process().Address().ok()) throw std::runtime_error(log());
  }

  TestServer* operator->() { return &*server_; }
  std::string address() const { return server_->address(); }
  std::string log() const { return folder_.Read("log"); }

  bool EventuallyLogs(const std::string& text) const {
    return Eventually([&] { return log().contains(text); });
  }

 private:
  Folder folder_;
  std::optional<TestServer> server_;
};

}  // namespace shardattn::testing
