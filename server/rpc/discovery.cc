#include "server/rpc/discovery.h"

#include <netdb.h>

#include <condition_variable>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "proto/wire/address.h"
#include "proto/wire/credentials.h"
#include "spdlog/spdlog.h"

namespace shardattn::rpc {
namespace {

constexpr absl::string_view kEveryAddress = "dns+";

// The addresses of HOST:PORT. Nothing if the resolver could not say.
std::optional<std::vector<std::string>> Resolve(const std::string& name) {
  const size_t colon = name.rfind(':');
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const int error = getaddrinfo(name.substr(0, colon).c_str(), nullptr, &hints, &list);
  if (error != 0 && error != EAI_NONAME && error != EAI_NODATA) return std::nullopt;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(list, freeaddrinfo);
  std::vector<std::string> found[2];
  for (const addrinfo* one = list; one != nullptr; one = one->ai_next) {
    char host[NI_MAXHOST];
    if (getnameinfo(one->ai_addr, one->ai_addrlen, host, sizeof host, nullptr, 0, NI_NUMERICHOST) != 0)
      continue;
    const bool v6 = one->ai_family == AF_INET6;
    found[v6].push_back(absl::StrCat(v6 ? "[" : "", host, v6 ? "]" : "", name.substr(colon)));
  }
  // A shard with an address of each kind would otherwise count twice.
  return found[found[0].empty()];
}

}  // namespace

Discovery::Discovery(ShardSet& shards, int first_number, std::span<wire::EventLoop* const> loops,
                     Options options)
    : shards_(shards), first_number_(first_number), options_(std::move(options)) {
  for (int number = first_number; number < kMaxShards; ++number)
    remotes_.emplace_back(loops, options_.credentials, options_.shared_memory);
}

Status Discovery::Start() {
  for (const auto* addresses : {&options_.prefill, &options_.decode}) {
    for (absl::string_view name : *addresses) {
      const bool by_name = absl::ConsumePrefix(&name, kEveryAddress);
      RETURN_IF_ERROR(options_.credentials->CheckPrivate(std::string(name)));
      if (!by_name) continue;
      const size_t colon = name.rfind(':');
      int port = 0;
      if (colon == 0 || colon == absl::string_view::npos ||
          !absl::SimpleAtoi(name.substr(colon + 1), &port) || port < 1 || port > 65535) {
        return Invalid("--prefill_shards or --decode_shards has \"dns+", name,
                       "\"; that form is dns+HOST:PORT");
      }
      resolved_[std::string(name)];
    }
  }
  if (!Update()) return Invalid("a merge service takes at most ", kMaxShards, " shards");
  for (const auto& [name, addresses] : resolved_) {
    if (addresses.empty()) spdlog::warn("{} has no address yet", name);
  }
  if (resolved_.empty()) return absl::OkStatus();
  thread_ = std::jthread([this](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    bool fitted = true;
    while (!std::condition_variable_any().wait_for(lock, stop, std::chrono::seconds(1),
                                                   [&] { return stop.stop_requested(); })) {
      if (std::exchange(fitted, Update()) && !fitted)
        spdlog::error("some shards are left out: a merge service takes at most {}", kMaxShards);
    }
  });
  return absl::OkStatus();
}

bool Discovery::Update() {
  for (auto& [name, addresses] : resolved_) addresses = Resolve(name).value_or(addresses);
  struct Wanted {
    ShardInfo info;
    std::string host_name;  // If the address came from looking one up.
  };
  std::vector<Wanted> wanted;
  for (const auto* entries : {&options_.prefill, &options_.decode}) {
    for (const std::string& entry : *entries) {
      const bool by_name = absl::StartsWith(entry, kEveryAddress);
      const std::string name = by_name ? entry.substr(kEveryAddress.size()) : "";
      for (const std::string& address : by_name ? resolved_[name] : std::vector{entry}) {
        auto shard = std::ranges::find(wanted, address, [](const Wanted& some) { return some.info.name; });
        if (shard == wanted.end()) shard = wanted.insert(shard, {{address}, std::string(wire::HostOf(name))});
        (entries == &options_.prefill ? shard->info.prefill : shard->info.decode) = true;
      }
    }
  }

  std::erase_if(numbers_, [&](const auto& member) {
    const auto& [address, number] = member;
    const auto name = [](const Wanted& some) { return some.info.name; };
    if (shards_.reachable().Has(number) || std::ranges::contains(wanted, address, name)) return false;
    spdlog::info("shard {} has left", address);
    shards_.Leave(number);
    return true;
  });
  for (const auto& [info, host_name] : wanted) {
    const bool by_name = !host_name.empty();
    const auto known = numbers_.find(info.name);
    if (known != numbers_.end()) {
      shards_.Join(known->second, remotes_[known->second - first_number_], info);
      continue;
    }
    if (numbers_.size() == remotes_.size()) return false;
    // In turn, so that what directories say of a number's last owner has had time to go.
    while (shards_.members().Has(first_number_ + static_cast<int>(turn_)))
      turn_ = (turn_ + 1) % remotes_.size();
    const int number = numbers_[info.name] = first_number_ + static_cast<int>(turn_);
    remotes_[turn_].PointAt(info.name, host_name);
    shards_.Join(number, remotes_[turn_], info, /*newcomer=*/by_name);
    turn_ = (turn_ + 1) % remotes_.size();
    if (by_name) spdlog::info("shard {} has joined", info.name);
  }
  return true;
}

Task<> Discovery::Close(wire::EventLoop& loop) {
  for (RemoteShard& remote : remotes_) co_await remote.Close(loop);
}

}  // namespace shardattn::rpc
