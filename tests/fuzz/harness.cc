#include "tests/fuzz/harness.h"

#include <google/protobuf/text_format.h>

#include "absl/strings/str_replace.h"
#include "proto/wire/messages.h"
#include "server/exchange/exchange.h"
#include "server/merge/merge_service.h"
#include "server/rpc/services.h"
#include "server/shard/local_shard.h"
#include "shardattn/v1/merge.pb.h"
#include "tests/support/must.h"
#include "tests/support/test_executor.h"

namespace shardattn::testing {
namespace {

class Discard final : public rpc::Replier {
 public:
  Task<Status> Send(wire::Frame frame, bool /*more*/) override {
    wire::Serialize(frame).Flatten();  // Reads every byte.
    co_return absl::OkStatus();
  }
  Cancellation& draining() override { return draining_; }

 private:
  Cancellation draining_;
};

// The CPU, but with no room for a pool that would only make the fuzzer slow.
class SmallDevice final : public Device {
 public:
  std::string name() const override { return "small"; }
  bool is_gpu() const override { return false; }
  DeviceRates rates() const override { return cpu_->rates(); }
  StatusOr<std::unique_ptr<Pool>> CreatePool(const PoolShape& shape) override {
    return shape.bytes() < (16 << 20) ? cpu_->CreatePool(shape) : absl::ResourceExhaustedError("too large");
  }
  StatusOr<std::unique_ptr<Pin>> PinHostMemory(std::span<std::byte> /*memory*/) override { return nullptr; }
  Status Merge(const MergeJob& job) override { return cpu_->Merge(job); }
  void WhenDone(Executor& executor, std::move_only_function<void(Status)> done) override {
    cpu_->WhenDone(executor, std::move(done));
  }

 private:
  const std::unique_ptr<Device> cpu_ = Must(OpenDevice("cpu", {.threads = 1}));
};

class Process {
 public:
  Process() {
    for (int i = 0; i < 2; ++i) set_.Join(i, shards_[i], {std::to_string(i), i == 0, i == 1});
    for (rpc::Service service : {rpc::AttentionRpcs(merge_, 1 << 20, /*one_own_shard=*/false),
                                 rpc::MergeRpcs(merger_, exchange_), rpc::ShardRpcs(shards_[0])}) {
      for (rpc::Method& method : service.methods) {
        method.name = absl::StrCat(service.name.substr(service.name.rfind('.') + 1), "/", method.name);
        methods.push_back(std::move(method));
      }
    }
  }

  Status Call(const rpc::Method& method, absl::string_view message) {
    ASSIGN_OR_RETURN(wire::Frame frame, wire::ParseFrame(absl::Cord(message)));
    Discard replier;
    std::optional<Status> status;
    TaskGroup group;
    group.Start(StoreResult(method.handler(executor_.context(), std::move(frame), replier), status));
    if (method.name == "MergeService/Collect") executor_.Advance(std::chrono::hours(1));
    executor_.RunUntil([&] { return status.has_value(); });
    return status.value();
  }

  std::vector<rpc::Method> methods;

 private:
  static inline SmallDevice device_;
  static inline const std::shared_ptr<Arena> arena_ = Must(Arena::Create(16 << 20));
  TestExecutor executor_;
  DeviceQueue queue_{device_, *arena_, [](const Status& status) { Must(status); }};
  LocalShard shards_[2] = {{queue_, 1}, {queue_, 2}};
  ShardSet set_;
  Merger merger_{queue_};
  MergeService merge_{set_, merger_, *arena_, {.span_tokens = 2, .piece_bytes = 100}};
  Exchange exchange_{merger_, {}};
};

const std::vector<std::string>& MethodNames() {
  static const auto kNames = [] {
    const Process process;
    std::vector<std::string> names(process.methods.size());
    std::ranges::transform(process.methods, names.begin(), &rpc::Method::name);
    return names;
  }();
  return kNames;
}

constexpr char kCache[] =
    R"(name: "c" layers: 1 kv_heads: 1 head_dim: 8 value_dim: 8 dtype: DTYPE_BFLOAT16 max_tokens: 256)";

}  // namespace

std::vector<RawCall> SplitCalls(absl::string_view input) {
  std::vector<RawCall> calls;
  while (input.size() >= 3) {
    const auto byte = [&](int i) { return static_cast<uint8_t>(input[i]); };
    calls.push_back({byte(0) % MethodNames().size(), std::string(input.substr(3, byte(1) | byte(2) << 8))});
    input.remove_prefix(3 + calls.back().message.size());
  }
  return calls;
}

std::string JoinCalls(const std::vector<RawCall>& calls) {
  std::string input;
  for (const auto& [method, message] : calls) {
    input += {static_cast<char>(method), static_cast<char>(message.size()),
              static_cast<char>(message.size() >> 8)};
    input += message;
  }
  return input;
}

std::unique_ptr<google::protobuf::Message> NewRequest(size_t method) {
  namespace pb = google::protobuf;
  const pb::MethodDescriptor* found = pb::DescriptorPool::generated_pool()->FindMethodByName(
      "shardattn.v1." + absl::StrReplaceAll(MethodNames().at(method), {{"/", "."}}));
  return std::unique_ptr<pb::Message>(
      pb::MessageFactory::generated_factory()->GetPrototype(found->input_type())->New());
}

std::vector<Status> RunCalls(absl::string_view input) {
  static const std::string kCreate = EncodeCall("AttentionService/CreateCache", kCache);
  Process process;
  std::vector<Status> outcomes;
  for (const auto& [method, message] : SplitCalls(absl::StrCat(kCreate, input)))
    outcomes.push_back(process.Call(process.methods[method], message));
  return {outcomes.begin() + 1, outcomes.end()};
}

std::string EncodeCall(const std::string& method, const std::string& text_format) {
  const size_t index = std::ranges::find(MethodNames(), method) - MethodNames().begin();
  const auto message = NewRequest(index);
  if (!google::protobuf::TextFormat::ParseFromString(text_format, message.get()))
    throw std::runtime_error(text_format);
  return JoinCalls({{index, message->SerializeAsString()}});
}

std::vector<std::string> SeedInputs() {
  const auto tensor = [](const char* name, int tokens, int dim = 8) {
    return absl::StrCat(" ", name, "_shape {dtype: DTYPE_BFLOAT16 tokens: ", tokens, " heads: 1 dim: ", dim,
                        "} ", name, ": \"", std::string(2 * tokens * dim, '?'), "\" ");
  };
  const auto attention = [](const char* method, const std::string& text) {
    return EncodeCall(absl::StrCat("AttentionService/", method), text);
  };
  const auto shard = [](const char* method, const std::string& text) {
    return EncodeCall(absl::StrCat("ShardService/", method), text);
  };
  const std::string kv = tensor("k", 3) + tensor("v", 3);
  const std::string entry = R"(entries {sequence: "s" length: 3 tokens: 3 lease_ms: 5000})";
  const std::string append = attention("Append", R"(cache: "c" )" + entry + kv);
  const std::string own = absl::StrCat("cache {", kCache, "} ");
  const std::string fork = R"(source: "s" target: "t" layers {length: 3})";
  const std::string spans = "layers {spans {end: 3}}";
  const std::string state =
      tensor("o", 1) +
      R"(lse: "????" lse_format {base: LSE_BASE_2 layout: LSE_LAYOUT_HEADS_TOKENS batch: 1})";
  std::vector<std::string> seeds = {
      attention("Attend",
                R"(cache: "c" window: 2 chunk: 3 softcap: 9 sinks: 1 alibi_slopes: 1 lse_format {} )"
                R"(custom_mask_shape {dtype: DTYPE_BITS tokens: 3 heads: 1 dim: 3} custom_mask: "???" )" +
                    entry + kv + tensor("q", 3)),
      append + attention("AttendStream", R"(cache: "c" )" + entry + tensor("q", 3)) +
          attention("Read", R"(cache: "c" entry {sequence: "s" length: 3 tokens: 2} form: FETCH_AS_STORED)"),
      append + attention("Fork", R"(cache: "c" )" + fork) +
          attention("Move", R"(cache: "c" sequence: "t" shard: "1")") +
          attention("Truncate", R"(cache: "c" sequence: "s" length: 1 epoch: 1)") +
          attention("GetSequence", R"(cache: "c" sequence: "t")"),
      append + attention("ListSequences", R"(cache: "c")") +
          attention("Renew", R"(cache: "c" sequences: "s")") +
          attention("Release", R"(cache: "c" sequences: "s")") + attention("GetUsage", R"(name: "c")") +
          attention("ListShards", "") + attention("DeleteCache", R"(name: "c")"),
      shard("Attend", own + R"(entries {sequence: "s" writes {end: 3} queries {end: 3} keys {end: 3}})" + kv +
                          tensor("q", 3)) +
          shard("Fork", own + "fork {" + fork + "}") + shard("MakeOffer", own + R"(sequence: "s")") +
          shard("Attend", own + R"(entries {sequence: "t" keys {end: 3}} fetch: FETCH_16_BIT)") +
          shard("Erase", own + R"(erasures {sequence: "s" )" + spans + "}"),
      shard("Adopt",
            own + R"(sequence: "s" offer {range {end: 64} stamps {stamp: 1} holding {)" + spans + "}}") +
          shard("ListHoldings", own + R"(sequences: "s")") + shard("GetState", "watcher: 1"),
      EncodeCall("MergeService/Merge", state) +
          EncodeCall(
              "MergeService/Contribute",
              R"(key {id: "m"} parts: "a" part: "a" row_order: "r" covers {ranges {end: 3}})" + state) +
          EncodeCall("MergeService/Collect", R"(key {id: "m"} expected {ranges {end: 3}} sinks: 1)")};
  for (const char* more :
       {"kv_format: KV_FORMAT_FP8 value_format: KV_FORMAT_Q4_0 keep_tokens: 1 deterministic: true",
        "kv_format: KV_FORMAT_Q8_0"}) {
    seeds.push_back(
        attention("CreateCache",
                  absl::StrCat(
                      R"(name: "d" layers: 2 kv_heads: 1 head_dim: 32 dtype: DTYPE_BFLOAT16 max_tokens: 64 )",
                      more)) +
        attention("Attend",
                  R"(cache: "d" )" + entry + tensor("q", 3, 32) + tensor("k", 3, 32) + tensor("v", 3, 32)));
  }
  return seeds;
}

}  // namespace shardattn::testing
