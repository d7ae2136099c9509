#include "client/local.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include "absl/strings/str_join.h"
#include "model/validate_tensors.h"

namespace shardattn {
namespace {

constexpr int kMaxShards = 64;  // Of each role.

struct Pipe {
  static StatusOr<Pipe> Create() {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
    return Pipe{Descriptor(ends[0]), Descriptor(ends[1])};
  }

  Descriptor read_end;
  Descriptor write_end;
};

std::vector<std::string> With(std::vector<std::string> flags, const std::vector<std::string>& more) {
  flags.append_range(more);
  return flags;
}

}  // namespace

StatusOr<std::unique_ptr<ServerProcess>> ServerProcess::Spawn(const std::vector<std::string>& flags,
                                                              std::filesystem::path program) {
  if (program.empty())
    program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("shardattn-server");
  std::vector<std::string> words = With({program, "--listen=127.0.0.1:0", "--stop_with_stdin"}, flags);
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  ASSIGN_OR_RETURN(Pipe input, Pipe::Create());
  ASSIGN_OR_RETURN(Pipe output, Pipe::Create());
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.read_end.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.write_end.get(), STDOUT_FILENO);
  // In a process group of its own, it survives a Ctrl-C that this process survives, such as an interpreter's.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, program.c_str(), &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return absl::ErrnoToStatus(error, absl::StrCat("cannot start ", program.string()));
  return std::make_unique<ServerProcess>(pid, std::move(input.write_end), std::move(output.read_end));
}

StatusOr<std::string> ServerProcess::Address() {
  if (!address_.empty()) return address_;
  std::string line;
  for (char next = 0; TEMP_FAILURE_RETRY(read(output_.get(), &next, 1)) == 1; line.push_back(next)) {
    if (next == '\n') return address_ = line;
  }
  return absl::UnavailableError("shardattn-server did not start; it gives the reason on standard error");
}

int ServerProcess::Stop(int signal) {
  if (!wait_status_) {
    kill(pid_, signal);
    kill(pid_, SIGCONT);
    TEMP_FAILURE_RETRY(waitpid(pid_, &wait_status_.emplace(-1), 0));
  }
  return *wait_status_;
}

StatusOr<LocalDeployment> LocalDeployment::Start(const Options& options, const std::filesystem::path& program,
                                                 const std::string& device) {
  RETURN_IF_ERROR(CheckBetween("prefill_shards", options.prefill_shards, 0, kMaxShards));
  RETURN_IF_ERROR(CheckBetween("decode_shards", options.decode_shards, 0, kMaxShards));
  LocalDeployment deployment;
  for (int i = 0; i < options.prefill_shards + options.decode_shards; ++i) {
    const std::string role = i < options.prefill_shards ? "--roles=prefill" : "--roles=decode";
    ASSIGN_OR_RETURN(deployment.shards.emplace_back(),
                     ServerProcess::Spawn(With({role, "--device=" + device}, options.flags), program));
  }
  std::vector<std::string> addresses;
  for (const auto& shard : deployment.shards) {
    ASSIGN_OR_RETURN(addresses.emplace_back(), shard->Address());
  }
  const auto first_decode = addresses.begin() + options.prefill_shards;
  deployment.merge_flags =
      With({"--roles=merge", "--prefill_shards=" + absl::StrJoin(addresses.begin(), first_decode, ","),
            "--decode_shards=" + absl::StrJoin(first_decode, addresses.end(), ",")},
           options.flags);
  ASSIGN_OR_RETURN(deployment.merge, ServerProcess::Spawn(deployment.merge_flags, program));
  ASSIGN_OR_RETURN(deployment.address, deployment.merge->Address());
  return deployment;
}

Status LocalDeployment::Stop() {
  bool clean = merge->Stop() == 0;
  for (const auto& shard : shards) clean &= shard->Stop() == 0;
  return clean ? absl::OkStatus() : absl::InternalError("a server did not stop cleanly");
}

}  // namespace shardattn
