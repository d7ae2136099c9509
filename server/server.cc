#include "server/server.h"

#include <algorithm>
#include <deque>
#include <thread>

#include "server/merge/merge_service.h"
#include "server/rpc/listener.h"
#include "server/rpc/remote_shard.h"
#include "server/rpc/services.h"
#include "server/shard/local_shard.h"

namespace shardattn {
namespace {

constexpr size_t kGpuRegionBytes = size_t{256} << 20;

StatusOr<std::shared_ptr<rpc::Resources>> Acquire(const ServerOptions& options,
                                                  std::unique_ptr<Device> device) {
  ASSIGN_OR_RETURN(std::shared_ptr<Arena> arena, Arena::Create(options.buffer_bytes));
  ASSIGN_OR_RETURN(std::unique_ptr<Pin> pin, device->PinHostMemory(arena->memory()));
  return std::shared_ptr<rpc::Resources>(
      new rpc::Resources{.device = std::move(device),
                         .arena = std::move(arena),
                         .arena_pin = std::move(pin),
                         .open_calls = rpc::Budget(options.max_calls),
                         .request_bytes = rpc::Budget(options.buffer_bytes),
                         .region_bytes = rpc::Budget(options.shared_bytes),
                         .gpu_region_bytes = rpc::Budget(kGpuRegionBytes),
                         .max_message_bytes = options.max_message_bytes,
                         .default_timeout = options.default_timeout});
}

class RunningServer final : public Server {
 public:
  RunningServer(const ServerOptions& options, std::shared_ptr<rpc::Resources> resources,
                std::function<void(const Status&)> on_failure)
      : options_(options),
        resources_(std::move(resources)),
        queue_(*resources_->device, *resources_->arena, std::move(on_failure)),
        merger_(queue_),
        merge_(shards_, merger_, *resources_->arena, {.span_tokens = options.span_tokens}) {}

  ~RunningServer() override {
    const Time deadline = std::chrono::steady_clock::now() + options_.grace;
    std::deque<std::jthread> drains;
    for (rpc::Listener& listener : listeners_) {
      drains.emplace_back([&, deadline] {
        listener.Drain(deadline, [&](wire::EventLoop& loop) -> Task<> {
          if (&listener != &listeners_.front()) co_return;
          for (rpc::RemoteShard& shard : remote_shards_) co_await shard.Close(loop);
        });
      });
    }
  }

  // Every address has a shard, if the process has that role. The first also has the merge service.
  Status Start() {
    for (const std::string& address : options_.listen) {
      listeners_.emplace_back(resources_, options_.loops, options_.poll_time);
      if (!options_.prefill && !options_.decode) continue;
      shards_.Add(local_shards_.emplace_back(address, queue_), options_.prefill, options_.decode);
    }
    AddRemoteShards();
    if (options_.merge && static_cast<size_t>(shards_.size()) > kMaxShards) {
      return Invalid("a merge service takes at most ", kMaxShards, " shards, and has ", shards_.size());
    }
    const bool one_own_shard = local_shards_.size() == 1 && remote_shards_.empty();
    for (size_t i = 0; i < listeners_.size(); ++i) {
      std::vector<rpc::Service> services;
      if (options_.merge && i == 0)
        services = {rpc::AttentionRpcs(merge_, options_.max_message_bytes, one_own_shard),
                    rpc::MergeRpcs(merge_)};
      if (!local_shards_.empty()) services.push_back(rpc::ShardRpcs(local_shards_[i]));
      ASSIGN_OR_RETURN(addresses_.emplace_back(),
                       listeners_[i].Start(options_.listen[i], std::move(services)));
    }
    return absl::OkStatus();
  }

  const std::vector<std::string>& addresses() const override { return addresses_; }

 private:
  void AddRemoteShards() {
    for (const auto* addresses : {&options_.prefill_shards, &options_.decode_shards}) {
      for (const std::string& address : *addresses) {
        if (std::ranges::count(remote_shards_, address, &Shard::name) > 0) continue;
        shards_.Add(
            remote_shards_.emplace_back(address, listeners_.front().loops(), options_.shared_bytes > 0),
            std::ranges::count(options_.prefill_shards, address) > 0,
            std::ranges::count(options_.decode_shards, address) > 0);
      }
    }
  }

  const ServerOptions options_;
  const std::shared_ptr<rpc::Resources> resources_;
  DeviceQueue queue_;
  std::deque<LocalShard> local_shards_;
  std::deque<rpc::RemoteShard> remote_shards_;
  ShardSet shards_;
  Merger merger_;
  MergeService merge_;
  std::deque<rpc::Listener> listeners_;
  std::vector<std::string> addresses_;
};

}  // namespace

StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options, std::unique_ptr<Device> device,
                                                std::function<void(const Status&)> on_failure) {
  ASSIGN_OR_RETURN(std::shared_ptr<rpc::Resources> resources, Acquire(options, std::move(device)));
  auto server = std::make_unique<RunningServer>(options, std::move(resources), std::move(on_failure));
  RETURN_IF_ERROR(server->Start());
  return server;
}

}  // namespace shardattn
