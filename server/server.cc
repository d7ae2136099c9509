#include "server/server.h"

#include <algorithm>
#include <deque>
#include <future>
#include <thread>

#include "base/random.h"
#include "server/exchange/exchange.h"
#include "server/merge/merge_service.h"
#include "server/merge/steward.h"
#include "server/metrics/endpoint.h"
#include "server/metrics/gauges.h"
#include "server/rpc/discovery.h"
#include "server/rpc/listener.h"
#include "server/rpc/services.h"
#include "server/shard/local_shard.h"
#include "spdlog/spdlog.h"

namespace shardattn {
namespace {

constexpr size_t kGpuRegionBytes = size_t{256} << 20;

StatusOr<std::shared_ptr<rpc::Resources>> Acquire(const ServerOptions& options,
                                                  std::unique_ptr<Device> device) {
  ASSIGN_OR_RETURN(std::shared_ptr<rpc::Access> access, rpc::Access::Load(options.access));
  for (const std::string& address : options.listen) RETURN_IF_ERROR(access->CheckListen(address));
  ASSIGN_OR_RETURN(std::shared_ptr<Arena> arena, Arena::Create(options.buffer_bytes));
  ASSIGN_OR_RETURN(std::unique_ptr<Pin> pin, device->PinHostMemory(arena->memory()));
  return std::shared_ptr<rpc::Resources>(new rpc::Resources{
      .access = std::move(access),
      .device = std::move(device),
      .arena = std::move(arena),
      .arena_pin = std::move(pin),
      .open_calls = rpc::Budget(options.max_calls),
      .request_bytes = rpc::Budget(options.buffer_bytes),
      .region_bytes = rpc::Budget(options.shared_bytes),
      .gpu_region_bytes = rpc::Budget(kGpuRegionBytes),
      .max_message_bytes = options.max_message_bytes,
      .default_timeout = options.default_timeout,
      .meters = options.metrics_listen.empty() ? nullptr : std::make_unique<MeterRegistry>(),
      .call_log = CallLog(options.max_call_logs)});
}

bool HasRemoteShards(const ServerOptions& options) {
  return !options.prefill_shards.empty() || !options.decode_shards.empty();
}

class RunningServer final : public Server {
 public:
  RunningServer(const ServerOptions& options, std::shared_ptr<rpc::Resources> resources,
                std::function<void(const Status&)> on_failure)
      : options_(options),
        resources_(std::move(resources)),
        queue_(*resources_->device, *resources_->arena, std::move(on_failure)),
        merger_(queue_),
        merge_(shards_, merger_, *resources_->arena,
               {.span_tokens = options.span_tokens, .hand_over_tokens = options.hand_over_tokens}),
        exchange_(merger_,
                  {options.buffer_bytes, CeilDiv<size_t>(options.max_calls, 4), options.default_timeout}),
        steward_(merge_.catalog(), RandomBits(), HasRemoteShards(options),
                 [](const Status& status) { spdlog::warn("{}", std::string(status.message())); }) {}

  // Any loop may have launched another's job, so all of them run until the last call has ended.
  ~RunningServer() override {
    const Time deadline = std::chrono::steady_clock::now() + options_.grace;
    if (metrics_ != nullptr) metrics_->ReportStopping();
    {
      std::deque<std::jthread> drains;
      for (rpc::Listener& listener : listeners_) {
        drains.emplace_back([&, deadline] {
          listener.Drain(deadline, [&](wire::EventLoop& loop) -> Task<> {
            if (&listener == &listeners_.front() && discovery_) co_await discovery_->Close(loop);
          });
        });
      }
    }
    metrics_.reset();  // A scrape needs the background loop.
    if (!background_thread_.joinable()) return;
    background_.Post([this] { stopping_.Cancel(); });
    background_thread_.join();
  }

  // Every address has a shard, if the process has that role. The first also has the merge service.
  Status Start() {
    for (const std::string& address : options_.listen) {
      listeners_.emplace_back(resources_, options_.loops, options_.poll_time);
      if (!options_.prefill && !options_.decode) continue;
      if (options_.merge && local_shards_.size() == kMaxShards)
        return Invalid("a merge service takes at most ", kMaxShards, " shards");
      local_shards_.emplace_back(queue_, RandomBits());
      JoinLocal(local_shards_.size() - 1, address);
    }
    if (HasRemoteShards(options_)) {
      std::vector<wire::EventLoop*> loops = listeners_.front().loops();
      loops.push_back(&background_);
      discovery_.emplace(
          shards_, local_shards_.size(), loops,
          rpc::Discovery::Options{options_.prefill_shards, options_.decode_shards,
                                  resources_->access->credentials(), options_.shared_bytes > 0});
      RETURN_IF_ERROR(discovery_->Start());
    }
    for (size_t i = 0; i < listeners_.size(); ++i) {
      std::vector<rpc::Service> services;
      if (options_.merge && i == 0) {
        services = {
            rpc::AttentionRpcs(merge_, options_.max_message_bytes,
                               /*one_own_shard=*/local_shards_.size() == 1 && !HasRemoteShards(options_)),
            rpc::MergeRpcs(merger_, exchange_)};
      }
      if (!local_shards_.empty()) services.push_back(rpc::ShardRpcs(local_shards_[i]));
      ASSIGN_OR_RETURN(addresses_.emplace_back(),
                       listeners_[i].Start(options_.listen[i], std::move(services)));
      if (!local_shards_.empty()) JoinLocal(i, addresses_.back());  // Its port is known only now.
    }
    background_thread_ = std::jthread([this] {
      TaskGroup group;
      group.Start(RunInBackground());
      background_.RunUntil([&] { return group.running() == 0; });
    });
    if (options_.metrics_listen.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(metrics_, MetricsEndpoint::Start(options_.metrics_listen, [this] { return Scrape(); }));
    return absl::OkStatus();
  }

  const std::vector<std::string>& addresses() const override { return addresses_; }

  std::string metrics_address() const override { return metrics_ == nullptr ? "" : metrics_->address(); }

  void Drain() override {
    for (LocalShard& shard : local_shards_) shard.Drain();
  }

  bool MayStop() override {
    return std::ranges::all_of(local_shards_,
                               [&](LocalShard& shard) { return shard.MayStop(background_.Now()); });
  }

  bool Drained() override {
    return std::ranges::all_of(local_shards_,
                               [](LocalShard& shard) { return shard.state() == ShardState::kDrained; });
  }

 private:
  void JoinLocal(size_t index, const std::string& name) {
    if (options_.merge)
      shards_.Join(static_cast<int>(index), local_shards_[index], {name, options_.prefill, options_.decode});
  }

  std::string Scrape() {
    Exposition page;
    std::promise<void> exposed;
    const std::future<void> done = exposed.get_future();
    background_.Post(
        [this, &page, exposed = std::move(exposed)]() mutable { ExposeShards(page, std::move(exposed)); });
    done.wait();
    resources_->meters->Expose(page);
    if (options_.merge) ExposeGroup(shards_, page);
    ExposeResources(*resources_, page);
    return page.Text();
  }

  Detached ExposeShards(Exposition& page, std::promise<void> exposed) {
    const Context context{&background_, Time::max(), &stopping_};
    for (size_t i = 0; i < local_shards_.size(); ++i)
      co_await ExposeShard(context, local_shards_[i], addresses_[i], page);
    exposed.set_value();
  }

  Task<> RefreshAccess(Context context) {
    while ((co_await Sleep(context, std::chrono::seconds(1))).ok()) resources_->access->Refresh();
  }

  Task<> RunInBackground() {
    const Context context{&background_, Time::max(), &stopping_, nullptr,
                          resources_->meters == nullptr ? nullptr : &resources_->meters->NewMeters()};
    TaskGroup tasks;
    tasks.Start(RefreshAccess(context));
    if (options_.merge) tasks.Start(steward_.Run(context));
    while ((co_await Sleep(context, Steward::kTick)).ok()) {
      for (LocalShard& shard : local_shards_) shard.Expire(background_.Now());
      exchange_.Expire(background_.Now());
    }
    co_await tasks.Join();
    if (discovery_) co_await discovery_->Close(background_);
  }

  const ServerOptions options_;
  const std::shared_ptr<rpc::Resources> resources_;
  DeviceQueue queue_;
  std::deque<LocalShard> local_shards_;
  ShardSet shards_;
  Merger merger_;
  MergeService merge_;
  Exchange exchange_;
  Steward steward_;

  // For leases, polls and moves. It never spins, and keeps their work off the loops that serve calls.
  wire::EventLoop background_{Duration()};
  Cancellation stopping_;
  std::jthread background_thread_;

  std::optional<rpc::Discovery> discovery_;
  std::deque<rpc::Listener> listeners_;
  std::vector<std::string> addresses_;
  std::unique_ptr<MetricsEndpoint> metrics_;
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
