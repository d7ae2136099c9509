// The C++ client. docs/client.md introduces it; docs/protocol.md says what each status means.
//
// Clients, caches and sequences are thread-safe, but a layer of a sequence takes one write at a time.
// Tensors are contiguous [tokens, heads, dim].
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/executor.h"
#include "model/exchange.h"
#include "model/lse.h"
#include "model/missing.h"
#include "model/requests.h"

namespace shardattn {

namespace client {
class Connection;
class SequenceState;
struct History;
}  // namespace client

struct ClientOptions {
  // For each call that sets none.
  Duration timeout = std::chrono::minutes(1);

  // A large call is spread over this many, each with a thread. They open when they are first needed.
  int connections = 4;

  // With a server of the same user on the same host, tensors go through shared memory.
  bool shared_memory = true;

  // How long a waiting thread polls before it sleeps. By default 2 ms on 8 cores or more, otherwise not at
  // all.
  std::optional<Duration> poll_time;

  // Any of the next four turns TLS on. Files may be replaced while the client runs. See docs/security.md.
  std::string tls_ca;    // A PEM file of the authorities that verify the server. By default, the system's.
  std::string tls_cert;  // PEM files, for a server that verifies its callers.
  std::string tls_key;
  std::string tls_server_name;  // Expected in the server's certificate. By default, the address's host.

  // Its first line is a bearer token. Beyond loopback it needs TLS.
  std::string token_file;
};

struct CallOptions {
  std::optional<float> scale;  // By default 1 / sqrt(head_dim). A latent cache needs it.
  bool causal = true;
  int32_t window = 0;  // If not 0, a query sees only keys less than this far from it.
  int32_t chunk = 0;   // If not 0, only keys in the same run of this many positions.
  float softcap = 0;

  // Each is empty, or has one for each query head.
  std::vector<float> alibi_slopes;
  std::vector<float> sinks;

  // [tokens, 1, width] of DType::kBits, in host memory. Bit j of a query's row says whether it sees its
  // sequence's j-th token of this call, whatever the options above say.
  std::optional<TensorView> custom_mask;

  // One for a tensor, or one for each of its heads. A float8 tensor needs it. For other K and V it fixes the
  // scale with which an fp8 cache stores them.
  std::vector<float> q_scale;
  std::vector<float> k_scale;
  std::vector<float> v_scale;

  Phase phase = Phase::kInferred;
  LseFormat lse_format;
  std::optional<Duration> timeout;

  // A W3C trace context, which every server on the call's way logs. One that is malformed is ignored.
  std::string traceparent;
};

// Where tensors on a GPU come from.
struct GpuStream {
  int device = 0;
  void* stream = nullptr;  // A cudaStream_t. The call reads its inputs after the work queued on it so far.
};

// With K and V a call stores them first. Without Q it only stores. A latent cache takes K alone.
struct Tensors {
  std::optional<TensorView> q;
  std::optional<TensorView> k;
  std::optional<TensorView> v;
  MutableTensorView out;         // [tokens, query heads, value_dim], of any floating-point type.
  float* lse = nullptr;          // If wanted, one for each row of `out`.
  std::optional<GpuStream> gpu;  // If all of them are on a GPU, and not in host memory.
};

class Sequence;

// One sequence's share of a call's tokens.
struct BatchItem {
  const Sequence* sequence = nullptr;
  int32_t tokens = 0;

  // Of the first query. A call that only reads needs it; one that stores goes on at the sequence's end.
  std::optional<int32_t> position;
};

// Runs on one of the client's threads, or at once if the call is refused. It must not block or make a
// blocking call, but may start an asynchronous one.
using Done = std::move_only_function<void(Status)>;

class Cache {
 public:
  const CacheSpec& spec() const { return *spec_; }

  // Always a new sequence: the label only helps to find it in messages. Nothing is sent yet.
  // Its lease is renewed for as long as it has a handle. kEndlessLease keeps it until it is released.
  Sequence NewSequence(const std::string& label, Duration lease = kDefaultLease) const;

  // Takes over a sequence from Sequence::Save(), in any process. The earlier handle must write no more.
  StatusOr<Sequence> Open(const std::string& state) const;

  // One layer of a ragged batch. After a failure the outputs hold anything, and the sequences are as before.
  Status Attend(int32_t layer, std::span<const BatchItem> batch, const Tensors& tensors,
                const CallOptions& options = {}) const;

  // The same without waiting. The memory of the tensors and of a custom mask must stay, unchanged, until the
  // call is done.
  void AttendAsync(int32_t layer, std::span<const BatchItem> batch, const Tensors& tensors,
                   const CallOptions& options, Done done) const;
  std::future<Status> AttendAsync(int32_t layer, std::span<const BatchItem> batch, const Tensors& tensors,
                                  const CallOptions& options = {}) const;

  // Frees the sequences' pages now. Dropping a handle does so only once its lease has ended.
  Status Release(std::span<const Sequence> sequences) const;
  Status Release(std::span<const std::string> ids) const;

  // Those that hold tokens on the shards that answer, in order of id.
  StatusOr<std::vector<SequenceSummary>> ListSequences() const;

  // Where the tokens of any sequence are, without a handle to it.
  StatusOr<SequenceInfo> Describe(const std::string& id) const;

  // One for each shard that answers.
  StatusOr<std::vector<CacheUsage>> Usage() const;

 private:
  friend class Client;
  friend Sequence;
  Cache(std::shared_ptr<client::Connection> connection, CacheSpec spec);

  std::shared_ptr<client::Connection> connection_;
  std::shared_ptr<const CacheSpec> spec_;
};

// A handle that keeps a sequence's lengths and epochs. Copies share them.
class Sequence {
 public:
  const std::string& id() const;

  // The tokens that calls have stored and returned OK for.
  int32_t length(int32_t layer) const;

  // Stores K and V, and attends.
  Status Attend(int32_t layer, TensorView q, TensorView k, std::optional<TensorView> v, MutableTensorView out,
                const CallOptions& options = {}) const;

  // Only reads, with the first query at `position`.
  Status AttendAt(int32_t layer, int32_t position, TensorView q, MutableTensorView out, float* lse = nullptr,
                  const CallOptions& options = {}) const;

  Status Append(int32_t layer, TensorView k, std::optional<TensorView> v,
                const CallOptions& options = {}) const;

  // Copies stored tokens from `position` on to host memory. The tensors have either pair of shapes that
  // CacheSpec::FetchShapes() gives, and `v` is left out where it has dim 0.
  Status Read(int32_t layer, int32_t position, MutableTensorView k, std::optional<MutableTensorView> v,
              std::optional<Duration> timeout = std::nullopt) const;

  // A new sequence with this one's tokens so far, and by default its lease. They share pages.
  StatusOr<Sequence> Fork(const std::string& label, std::optional<Duration> lease = std::nullopt) const;

  // Keeps at most `length` tokens in every layer. Dropping up to 64, as of a rejected draft, sends nothing.
  Status Truncate(int32_t length) const;

  // Moves the tokens to a shard from Client::ListShards(), or by default to the one where the sequence
  // decodes. Other threads may go on using it, but what they write meanwhile may stay behind.
  Status Move(const std::string& shard = "", std::optional<Duration> timeout = std::nullopt) const;

  // Where its tokens are.
  StatusOr<SequenceInfo> Describe() const;

  // The tokens that no shard which answers has, for each layer that lacks any.
  StatusOr<std::vector<MissingTokens>> Missing() const;

  // Stores lost tokens again, from `position` on. K and V must be those that were first stored there.
  Status Repair(int32_t layer, int32_t position, TensorView k, std::optional<TensorView> v,
                const CallOptions& options = {}) const;

  // The handle as a line of text, for Cache::Open(). The lease runs on while nobody has a handle.
  std::string Save() const;

  Status Release() const { return cache_.Release({this, 1}); }

  // For the library's own use.
  const std::shared_ptr<client::SequenceState>& state() const { return state_; }

 private:
  friend Cache;
  Sequence(Cache cache, client::History history);

  Cache cache_;
  std::shared_ptr<client::SequenceState> state_;
};

// A partial attention state from anywhere.
struct StateView {
  TensorView o;
  const float* lse = nullptr;  // One for each row of `o`. -inf or +inf marks an empty row.
};

struct CollectOptions {
  std::string row_order;            // If not empty, the parts must have the same.
  std::vector<Positions> expected;  // If given, the parts together must cover exactly these keys.
  std::vector<float> sinks;         // None, or one for each head.
  LseFormat lse_format;
  std::optional<Duration> timeout;
};

class Client {
 public:
  // `address` is a merge service's HOST:PORT or unix:PATH. Fails if none answers there.
  static StatusOr<Client> Connect(const std::string& address, const ClientOptions& options = {});

  Client(Client&&) = default;
  Client& operator=(Client&&) = delete;

  // Cancels the calls in flight and waits for them. Later calls on its caches and sequences fail.
  ~Client();

  // Creating the same cache again succeeds.
  StatusOr<Cache> CreateCache(const CacheSpec& spec) const;
  StatusOr<Cache> OpenCache(const std::string& name) const;
  StatusOr<std::vector<CacheSpec>> ListCaches() const;
  Status DeleteCache(const std::string& name) const;

  StatusOr<std::vector<ShardInfo>> ListShards() const;

  // Joins states of one shape over disjoint keys. `format` is that of their LSEs and of `out_lse`.
  Status Merge(std::span<const StateView> states, LseFormat format, MutableTensorView out,
               float* out_lse = nullptr) const;

  // Hands in one part of a merge, and waits for all the parts of one. Every producer and consumer of a key
  // must be connected to the same server.
  Status Contribute(const MergeKey& key, const PartLabel& label, StateView state, LseFormat format) const;
  Status Collect(const MergeKey& key, MutableTensorView out, float* out_lse = nullptr,
                 const CollectOptions& options = {}) const;

 private:
  explicit Client(std::shared_ptr<client::Connection> connection) : connection_(std::move(connection)) {}

  std::shared_ptr<client::Connection> connection_;
};

}  // namespace shardattn
