// shardattn-server: its flags, its signals and its exit status.
#include <malloc.h>
#include <poll.h>
#include <sys/signalfd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <iostream>

#include "absl/flags/flag.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "base/command_line.h"
#include "base/cores.h"
#include "base/descriptor.h"
#include "proto/wire/event_loop.h"
#include "server/metrics/logs.h"
#include "server/server.h"
#include "spdlog/spdlog.h"

namespace {
using List = std::vector<std::string>;
const shardattn::ServerOptions& Defaults() {
  static const shardattn::ServerOptions kDefaults;
  return kDefaults;
}
}  // namespace

ABSL_FLAG(List, roles, List({"merge", "prefill", "decode"}), "Any of merge, prefill and decode");
ABSL_FLAG(List, listen, Defaults().listen,
          "HOST:PORT or unix:PATH. Port 0 picks a free one. Each further address hosts another shard");
ABSL_FLAG(List, prefill_shards, {},
          "For the merge role: other processes' prefill shards, as HOST:PORT or, for all that a name has, "
          "dns+HOST:PORT");
ABSL_FLAG(List, decode_shards, {}, "The same for decode shards");
ABSL_FLAG(std::string, tls_cert, "",
          "A PEM certificate chain. The server serves TLS with it, and shows it to shards");
ABSL_FLAG(std::string, tls_key, "", "The PEM private key of --tls_cert");
ABSL_FLAG(std::string, tls_ca, "",
          "PEM authorities. Shards and callers must show a certificate that one of them has signed");
ABSL_FLAG(bool, tls_verify_callers, true,
          "If false, --tls_ca verifies only shards, and callers need no certificate");
ABSL_FLAG(std::string, tls_shard_name, "",
          "The name that shards' certificates must have. By default, the HOST of each one's address");
ABSL_FLAG(std::string, token_file, "",
          "Bearer tokens, one on each line. Every call needs one of them, and the first is sent to shards");
ABSL_FLAG(bool, insecure, false, "Listen beyond loopback even without TLS and a check of callers");
ABSL_FLAG(
    std::string, device, "auto",
    "cpu, cuda:N, or auto: the first GPU if there is one and the process has a shard, otherwise the CPU");
ABSL_FLAG(int, cpu_threads, 0, "Threads that compute on the CPU; 0 for one on each core");
ABSL_FLAG(int, loops, std::clamp(shardattn::UsableCores() / 2, 1, 4), "Event loops for each address");
ABSL_FLAG(absl::Duration, poll_time, absl::FromChrono(shardattn::wire::DefaultPollTime()),
          "How long a loop polls after an event before it sleeps");
ABSL_FLAG(int, span_tokens, Defaults().span_tokens,
          "How many tokens of a prompt go to one prefill shard at a time");
ABSL_FLAG(int, hand_over_tokens, Defaults().hand_over_tokens,
          "A sequence of up to this many tokens moves to its decode shard once it decodes; 0 for none");
ABSL_FLAG(int, buffer_mib, Defaults().buffer_bytes >> 20,
          "Memory for tensors in flight, and as much again for requests and for merges not yet collected");
ABSL_FLAG(int, shared_mib, Defaults().shared_bytes >> 20,
          "Shared memory for callers on this host; 0 turns it off, also toward shards");
ABSL_FLAG(int, max_message_mib, Defaults().max_message_bytes >> 20,
          "The largest request, and the largest unary reply");
ABSL_FLAG(int, max_calls, Defaults().max_calls, "Unary calls and streams open at once");
ABSL_FLAG(absl::Duration, default_timeout, absl::FromChrono(Defaults().default_timeout),
          "For a call that sets none, and for a reply that its caller leaves unread");
ABSL_FLAG(absl::Duration, grace, absl::FromChrono(Defaults().grace),
          "How long calls in flight may take once the server stops");
ABSL_FLAG(absl::Duration, drain_timeout, absl::Minutes(10),
          "How long after SIGTERM a shard may wait for its tokens to be moved to others");
ABSL_FLAG(std::string, log_level, "info", "debug, info, warning or error");
ABSL_FLAG(std::string, log_format, "text", "text, or json for an object on each line");
ABSL_FLAG(int, max_call_logs, Defaults().max_call_logs, "Lines a second about failed and traced calls");
ABSL_FLAG(std::string, metrics_listen, "",
          "HOST:PORT to serve /metrics, /healthz and /readyz on, in plain HTTP and to anyone");
ABSL_FLAG(bool, stop_with_stdin, false,
          "Stop when standard input closes, as it does when a parent process dies");

namespace shardattn {
namespace {

StatusOr<Duration> DurationFlag(const absl::Flag<absl::Duration>& flag, absl::Duration low) {
  ASSIGN_OR_RETURN(const absl::Duration value, FlagBetween(flag, low, absl::Hours(24)));
  return absl::ToChronoNanoseconds(value);
}

Status ReadRoles(ServerOptions& options) {
  const List roles = absl::GetFlag(FLAGS_roles);
  options.merge = std::ranges::contains(roles, "merge");
  options.prefill = std::ranges::contains(roles, "prefill");
  options.decode = std::ranges::contains(roles, "decode");
  if (roles.empty() || std::ssize(roles) != int{options.merge} + int{options.prefill} + int{options.decode}) {
    return Invalid("--roles is \"", absl::StrJoin(roles, ","),
                   "\"; it takes merge, prefill and decode, each at most once");
  }
  options.listen = absl::GetFlag(FLAGS_listen);
  options.prefill_shards = absl::GetFlag(FLAGS_prefill_shards);
  options.decode_shards = absl::GetFlag(FLAGS_decode_shards);
  if (options.listen.empty()) return Invalid("--listen needs an address");
  if (options.listen.size() > 1 && !options.prefill && !options.decode)
    return Invalid("--listen takes several addresses only for shards");
  for (const List* shards : {&options.prefill_shards, &options.decode_shards}) {
    if (!shards->empty() && !options.merge)
      return Invalid("--prefill_shards and --decode_shards need the merge role");
    if (std::ranges::contains(*shards, ""))
      return Invalid("--prefill_shards or --decode_shards has an empty address");
  }
  return absl::OkStatus();
}

StatusOr<ServerOptions> ReadOptions() {
  constexpr size_t kMebibyte = 1 << 20;
  ServerOptions options;
  RETURN_IF_ERROR(ReadRoles(options));
  options.access = {.credentials = {.tls_ca = absl::GetFlag(FLAGS_tls_ca),
                                    .tls_cert = absl::GetFlag(FLAGS_tls_cert),
                                    .tls_key = absl::GetFlag(FLAGS_tls_key),
                                    .server_name = absl::GetFlag(FLAGS_tls_shard_name),
                                    .token_file = absl::GetFlag(FLAGS_token_file)},
                    .verify_callers = absl::GetFlag(FLAGS_tls_verify_callers),
                    .insecure = absl::GetFlag(FLAGS_insecure)};
  options.metrics_listen = absl::GetFlag(FLAGS_metrics_listen);
  ASSIGN_OR_RETURN(options.max_call_logs, FlagBetween(FLAGS_max_call_logs, 1, 1 << 20));
  ASSIGN_OR_RETURN(options.loops, FlagBetween(FLAGS_loops, 1, 256));
  ASSIGN_OR_RETURN(options.span_tokens, FlagBetween(FLAGS_span_tokens, 1, kMaxPosition));
  ASSIGN_OR_RETURN(options.hand_over_tokens, FlagBetween(FLAGS_hand_over_tokens, 0, kMaxPosition));
  ASSIGN_OR_RETURN(options.max_calls, FlagBetween(FLAGS_max_calls, 1, 1 << 20));
  ASSIGN_OR_RETURN(const int message_mib, FlagBetween(FLAGS_max_message_mib, 8, 2047));
  ASSIGN_OR_RETURN(const int buffer_mib, FlagBetween(FLAGS_buffer_mib, message_mib, 1 << 20));
  ASSIGN_OR_RETURN(const int shared_mib, FlagBetween(FLAGS_shared_mib, 0, 1 << 20));
  options.max_message_bytes = message_mib * kMebibyte;
  options.buffer_bytes = buffer_mib * kMebibyte;
  options.shared_bytes = shared_mib * kMebibyte;
  ASSIGN_OR_RETURN(options.poll_time, DurationFlag(FLAGS_poll_time, absl::ZeroDuration()));
  ASSIGN_OR_RETURN(options.default_timeout, DurationFlag(FLAGS_default_timeout, absl::Milliseconds(1)));
  ASSIGN_OR_RETURN(options.grace, DurationFlag(FLAGS_grace, absl::ZeroDuration()));
  return options;
}

bool LogsJson() { return absl::GetFlag(FLAGS_log_format) == "json"; }

Status StartLogging() {
  if (const std::string format = absl::GetFlag(FLAGS_log_format); format != "text" && !LogsJson())
    return Invalid("--log_format is \"", format, "\"; it takes text or json");
  const std::string name = absl::GetFlag(FLAGS_log_level);
  const spdlog::level::level_enum level = spdlog::level::from_str(name);
  if (level == spdlog::level::off)
    return Invalid("--log_level is \"", name, "\"; it takes debug, info, warning or error");
  LogToStandardError(LogsJson());
  spdlog::set_level(level);
  return absl::OkStatus();
}

void TuneProcess() {
  // NOLINTBEGIN(concurrency-mt-unsafe): no thread has started.
  // With gRPC's default, epoll1, any loop may read any connection and must then wake the one that it is for.
  setenv("GRPC_POLL_STRATEGY", "poll", /*replace=*/0);
  // By default CUDA loads a kernel at its first launch, when caches may have taken all the memory.
  setenv("CUDA_MODULE_LOADING", "EAGER", /*replace=*/0);
  // gRPC reads into malloc's memory. Handing that back after every message means faulting it in again.
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
  // NOLINTEND(concurrency-mt-unsafe)
}

// Call it before any thread starts, so that they all inherit the mask.
Descriptor CatchStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return Descriptor(signalfd(-1, &signals, SFD_CLOEXEC));
}

// Returns the signal that came, or 0 if none did in time. A closed standard input counts as SIGINT.
int AwaitSignal(const Descriptor& signals, int milliseconds) {
  // poll() reports a hang-up whatever it is asked for, and skips a negative descriptor.
  pollfd sources[] = {{signals.get(), POLLIN, 0},
                      {absl::GetFlag(FLAGS_stop_with_stdin) ? STDIN_FILENO : -1, 0, 0}};
  if (TEMP_FAILURE_RETRY(poll(sources, 2, milliseconds)) == 0) return 0;
  signalfd_siginfo info{.ssi_signo = SIGINT};
  if (sources[0].revents != 0) std::ignore = read(signals.get(), &info, sizeof info);
  return static_cast<int>(info.ssi_signo);
}

void Drain(Server& server, const Descriptor& signals, Duration timeout) {
  constexpr int kCheckMilliseconds = 20;
  const Time deadline = std::chrono::steady_clock::now() + timeout;
  server.Drain();
  if (!server.Drained()) spdlog::info("draining");
  while (!server.MayStop() && std::chrono::steady_clock::now() < deadline) {
    if (AwaitSignal(signals, kCheckMilliseconds) == SIGINT) break;
  }
  if (!server.Drained()) spdlog::warn("tokens that no other shard has taken are lost");
}

Status Serve() {
  const Descriptor signals = CatchStopSignals();
  TuneProcess();
  RETURN_IF_ERROR(StartLogging());
  ASSIGN_OR_RETURN(const ServerOptions options, ReadOptions());
  ASSIGN_OR_RETURN(const Duration drain_timeout, DurationFlag(FLAGS_drain_timeout, absl::ZeroDuration()));

  // States reach a merge service in host memory, and two processes that take turns on a GPU slow each other.
  std::string device_name = absl::GetFlag(FLAGS_device);
  if (device_name == "auto" && !options.prefill && !options.decode) device_name = "cpu";
  ASSIGN_OR_RETURN(const int threads, FlagBetween(FLAGS_cpu_threads, 0, 4096));
  ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenDevice(device_name, {.threads = threads}));
  device_name = device->name();

  std::atomic<bool> device_failed = false;
  const auto on_failure = [&](const Status& status) {
    device_failed = true;
    spdlog::error("{} is unusable: {}", device_name, std::string(status.message()));
    kill(getpid(), SIGINT);
  };
  ASSIGN_OR_RETURN(std::unique_ptr<Server> server, Server::Start(options, std::move(device), on_failure));
  const std::string addresses = absl::StrJoin(server->addresses(), ",");
  spdlog::info("serving {} on {} with {}", absl::StrJoin(absl::GetFlag(FLAGS_roles), ","), addresses,
               device_name);
  if (!options.metrics_listen.empty()) spdlog::info("metrics are on {}", server->metrics_address());
  std::cout << addresses << '\n' << std::flush;

  if (AwaitSignal(signals, -1) == SIGTERM) Drain(*server, signals, drain_timeout);
  spdlog::info("stopping");
  server.reset();
  return device_failed ? absl::InternalError("stopped because the device failed") : absl::OkStatus();
}

int ConcludeInLogFormat(const char* program, const Status& status) {
  if (status.ok() || !LogsJson()) return Conclude(program, status);
  LogToStandardError(/*json=*/true);
  spdlog::error("{}", std::string(status.message()));
  return 1;
}

}  // namespace
}  // namespace shardattn

int main(int argc, char** argv) {
  return shardattn::RunProgram(
      argc, argv, "serves attention over a sharded KV cache. It prints its addresses once it is ready.",
      shardattn::Serve, shardattn::ConcludeInLogFormat);
}
