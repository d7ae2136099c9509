#include "proto/wire/messages.h"

#include "base/arena.h"
#include "model/validate.h"
#include "proto/wire/fields.h"

namespace shardattn::wire {
namespace {

constexpr int kQField = v1::AttendRequest::kQFieldNumber;
constexpr int kKField = v1::AttendRequest::kKFieldNumber;
constexpr int kVField = v1::AttendRequest::kVFieldNumber;
constexpr int kOField = v1::AttendResponse::kOFieldNumber;
constexpr int kLseField = v1::AttendResponse::kLseFieldNumber;
constexpr int kFetchedKField = v1::ReadResponse::kKFieldNumber;
constexpr int kFetchedVField = v1::ReadResponse::kVFieldNumber;

// Holds a message whose entries would otherwise take several allocations each.
class Scratch {
 public:
  template <class Proto>
  Proto& Make() {
    return *Proto::default_instance().New(&arena_);
  }

 private:
  alignas(8) char block_[16 << 10];
  google::protobuf::Arena arena_{block_, sizeof block_};
};

StatusOr<std::optional<Tensor>> DecodeInput(const char* field, bool has_shape, const v1::TensorShape& proto,
                                            absl::Cord bytes) {
  if (!has_shape && !bytes.empty()) return Invalid(field, " has bytes but no ", field, "_shape");
  if (!has_shape) return std::optional<Tensor>();
  ASSIGN_OR_RETURN(const TensorShape shape, DecodeShape(field, proto));
  ASSIGN_OR_RETURN(Tensor tensor, MakeTensor(field, shape, std::move(bytes)));
  return std::optional(std::move(tensor));
}

// For the two messages that have the fields of a LayerWork.
template <class Proto>
Frame EncodeWork(const LayerWork& work, Proto& proto) {
  Frame frame;
  const auto add = [&](const Tensor& tensor, v1::TensorShape* shape, int field) {
    EncodeShape(tensor.shape, *shape);
    frame.tensors.push_back({field, tensor.bytes});
  };
  if (work.q) add(*work.q, proto.mutable_q_shape(), kQField);
  if (work.k) add(*work.k, proto.mutable_k_shape(), kKField);
  if (work.v) add(*work.v, proto.mutable_v_shape(), kVField);
  proto.set_layer(work.layer);
  proto.set_resend(work.resend);
  const Scoring& scoring = work.scoring;
  proto.set_mask(scoring.mask.causal ? v1::MASK_CAUSAL : v1::MASK_NONE);
  proto.set_window(scoring.mask.window);
  proto.set_chunk(scoring.mask.chunk);
  proto.set_softcap(scoring.softcap);
  if (scoring.scale) proto.set_scale(*scoring.scale);
  proto.mutable_alibi_slopes()->Add(scoring.alibi_slopes.begin(), scoring.alibi_slopes.end());
  proto.mutable_sinks()->Add(scoring.sinks.begin(), scoring.sinks.end());
  proto.mutable_q_scale()->Add(scoring.q_scales.begin(), scoring.q_scales.end());
  proto.mutable_k_scale()->Add(work.k_scales.begin(), work.k_scales.end());
  proto.mutable_v_scale()->Add(work.v_scales.begin(), work.v_scales.end());
  if (work.custom_mask) {
    EncodeShape(work.custom_mask->shape, *proto.mutable_custom_mask_shape());
    proto.set_custom_mask(std::string(work.custom_mask->bytes));
  }
  if (work.out_dtype) proto.set_out_dtype(EncodeEnum<v1::DType>(*work.out_dtype));
  frame.fields = proto.SerializeAsString();
  return frame;
}

template <class Proto>
Status DecodeWork(const Proto& proto, const Frame& frame, LayerWork& work) {
  ASSIGN_OR_RETURN(work.q, DecodeInput("q", proto.has_q_shape(), proto.q_shape(), frame.Bytes(kQField)));
  ASSIGN_OR_RETURN(work.k, DecodeInput("k", proto.has_k_shape(), proto.k_shape(), frame.Bytes(kKField)));
  ASSIGN_OR_RETURN(work.v, DecodeInput("v", proto.has_v_shape(), proto.v_shape(), frame.Bytes(kVField)));
  ASSIGN_OR_RETURN(work.out_dtype, DecodeOptionalEnum("out_dtype", proto.out_dtype(), kLastDType));
  if (!v1::Mask_IsValid(proto.mask())) return Invalid("mask has the unknown value ", proto.mask());
  work.layer = proto.layer();
  work.resend = proto.resend();
  const auto floats = [](const auto& field) { return std::vector<float>(std::from_range, field); };
  work.k_scales = floats(proto.k_scale());
  work.v_scales = floats(proto.v_scale());
  work.scoring = {.scale = proto.has_scale() ? std::optional(proto.scale()) : std::nullopt,
                  .mask = {proto.mask() != v1::MASK_NONE, proto.window(), proto.chunk()},
                  .softcap = proto.softcap(),
                  .q_scales = floats(proto.q_scale()),
                  .alibi_slopes = floats(proto.alibi_slopes()),
                  .sinks = floats(proto.sinks())};
  ASSIGN_OR_RETURN(work.custom_mask, DecodeInput("custom_mask", proto.has_custom_mask_shape(),
                                                 proto.custom_mask_shape(), absl::Cord(proto.custom_mask())));
  return absl::OkStatus();
}

// `own` are the positions of the entry's queries.
template <class Proto>
PositionRange DecodeCustomRange(const Proto& entry, const LayerWork& work, PositionRange own) {
  if (entry.has_custom_range()) return {entry.custom_range().begin(), entry.custom_range().end()};
  return work.custom_mask ? own : PositionRange();
}

void EncodeEntry(const Entry& entry, v1::Entry& proto) {
  proto.set_sequence(entry.sequence);
  proto.set_length(entry.length);
  proto.set_position(entry.position);
  proto.set_tokens(entry.tokens);
  proto.set_epoch(entry.epoch);
  proto.set_previous_epoch(entry.previous_epoch);
  if (!entry.custom.empty()) EncodeRange(entry.custom, *proto.mutable_custom_range());
  if (entry.lease) proto.set_lease_ms(EncodeLease(*entry.lease));
  if (entry.call_position) proto.set_call_position(*entry.call_position);
}

Entry DecodeEntry(v1::Entry& proto, const LayerWork& work) {
  // Validation refuses a sum that overflows before it looks at this.
  const auto end = static_cast<int32_t>(int64_t{proto.position()} + proto.tokens());
  return {std::move(*proto.mutable_sequence()),
          proto.length(),
          proto.position(),
          proto.tokens(),
          proto.epoch(),
          proto.previous_epoch(),
          DecodeCustomRange(proto, work, {proto.position(), end}),
          DecodeLease(proto.lease_ms()),
          proto.has_call_position() ? std::optional(proto.call_position()) : std::nullopt};
}

// For the two replies that can carry stored tokens.
template <class Proto>
Frame EncodeTokens(const KeysValues& tokens, Proto& proto) {
  EncodeShape(tokens.k.shape, *proto.mutable_k_shape());
  if (tokens.v.shape.dim > 0) EncodeShape(tokens.v.shape, *proto.mutable_v_shape());
  Frame frame = ToFrame(proto);
  frame.tensors = {{kFetchedKField, tokens.k.bytes}, {kFetchedVField, tokens.v.bytes}};
  return frame;
}

StatusOr<TensorShape> DecodeReplyShape(const char* field, const v1::TensorShape& proto) {
  ASSIGN_OR_RETURN(const DType dtype, DecodeEnum(field, proto.dtype(), kLastDType));
  return TensorShape{dtype, proto.tokens(), proto.heads(), proto.dim()};
}

template <class Proto>
StatusOr<KeysValues> DecodeTokens(const Proto& proto, const Frame& frame) {
  ASSIGN_OR_RETURN(const TensorShape k, DecodeReplyShape("k_shape.dtype", proto.k_shape()));
  TensorShape v{k.dtype, k.tokens, k.heads, 0};
  if (proto.has_v_shape()) {
    ASSIGN_OR_RETURN(v, DecodeReplyShape("v_shape.dtype", proto.v_shape()));
  }
  return KeysValues{{k, frame.Bytes(kFetchedKField)}, {v, frame.Bytes(kFetchedVField)}};
}

}  // namespace

v1::Cache Encode(const CacheSpec& cache) {
  v1::Cache proto;
  proto.set_name(cache.name);
  proto.set_layers(cache.layers);
  proto.set_kv_heads(cache.kv_heads);
  proto.set_head_dim(cache.head_dim);
  proto.set_value_dim(cache.value_dim);
  proto.set_dtype(EncodeEnum<v1::DType>(cache.dtype));
  proto.set_max_tokens(cache.max_tokens);
  proto.set_kv_format(EncodeEnum<v1::KvFormat>(cache.kv_format));
  if (cache.value_format) proto.set_value_format(EncodeEnum<v1::KvFormat>(*cache.value_format));
  proto.set_latent(cache.latent);
  proto.set_keep_tokens(cache.keep_tokens);
  proto.set_deterministic(cache.deterministic);
  return proto;
}

StatusOr<CacheSpec> Decode(const v1::Cache& cache) {
  ASSIGN_OR_RETURN(const DType dtype, DecodeEnum("dtype", cache.dtype(), kLastDType));
  ASSIGN_OR_RETURN(const auto kv_format, DecodeOptionalEnum("kv_format", cache.kv_format(), KvFormat::kQ4));
  ASSIGN_OR_RETURN(const auto value_format,
                   DecodeOptionalEnum("value_format", cache.value_format(), KvFormat::kQ4));
  return Complete({cache.name(), cache.layers(), cache.kv_heads(), cache.head_dim(), cache.value_dim(), dtype,
                   cache.max_tokens(), kv_format.value_or(KvFormat::kPlain), value_format, cache.latent(),
                   cache.keep_tokens(), cache.deterministic()});
}

v1::CacheUsage Encode(const CacheUsage& usage) {
  v1::CacheUsage proto;
  proto.set_shard(usage.shard);
  proto.set_pages(usage.pages);
  proto.set_used_pages(usage.used_pages);
  proto.set_page_bytes(usage.page_bytes);
  proto.set_clamped_values(usage.clamped_values);
  proto.set_sequences(usage.sequences);
  proto.set_draining(usage.draining);
  return proto;
}

CacheUsage Decode(const v1::CacheUsage& usage) {
  return {usage.shard(),          usage.pages(),     usage.used_pages(), usage.page_bytes(),
          usage.clamped_values(), usage.sequences(), usage.draining()};
}

v1::ListCachesResponse Encode(const std::vector<CacheSpec>& caches) {
  v1::ListCachesResponse proto;
  for (const CacheSpec& cache : caches) *proto.add_caches() = Encode(cache);
  return proto;
}

StatusOr<std::vector<CacheSpec>> Decode(const v1::ListCachesResponse& caches) {
  std::vector<CacheSpec> specs;
  for (const v1::Cache& cache : caches.caches()) {
    ASSIGN_OR_RETURN(specs.emplace_back(), Decode(cache));
  }
  return specs;
}

Frame Encode(const AttendRequest& request, bool wants_lse) {
  Scratch scratch;
  auto& proto = scratch.Make<v1::AttendRequest>();
  proto.set_cache(request.cache);
  proto.set_phase(static_cast<v1::Phase>(request.phase));
  if (wants_lse) proto.mutable_lse_format();
  for (const Entry& entry : request.entries) EncodeEntry(entry, *proto.add_entries());
  return EncodeWork(request, proto);
}

StatusOr<AttendCall> DecodeAttendCall(const Frame& frame) {
  Scratch scratch;
  auto& proto = scratch.Make<v1::AttendRequest>();
  RETURN_IF_ERROR(ParseRequest(frame, proto));
  AttendCall call;
  AttendRequest& request = call.request;
  RETURN_IF_ERROR(DecodeWork(proto, frame, request));
  if (!v1::Phase_IsValid(proto.phase())) return Invalid("phase has the unknown value ", proto.phase());
  request.phase = static_cast<Phase>(proto.phase());
  request.cache = std::move(*proto.mutable_cache());
  request.entries.reserve(proto.entries_size());
  for (v1::Entry& entry : *proto.mutable_entries()) request.entries.push_back(DecodeEntry(entry, request));
  if (proto.has_lse_format()) {
    ASSIGN_OR_RETURN(call.lse_format, DecodeResultLseFormat(proto.lse_format()));
    if (call.lse_format->batch != 1) return Invalid("lse_format.batch is only for MergeService");
  }
  return call;
}

Frame Encode(const Result& result, std::optional<LseFormat> lse_format) {
  const auto& [o, lse] = result.state;
  v1::AttendResponse proto;
  EncodeShape(o.shape, *proto.mutable_o_shape());
  proto.set_first_token(result.first_token);
  Frame frame = ToFrame(proto);
  frame.tensors.push_back({kOField, o.bytes});
  if (lse_format == LseFormat()) {
    frame.tensors.push_back({kLseField, lse.bytes});
  } else if (lse_format) {
    std::vector<float> values(o.shape.rows());
    std::vector<float> inside(values.size());
    CopyTo(lse.bytes, inside.data());
    ExportLse(inside, {values.data(), *lse_format, o.shape}, 0);
    frame.tensors.push_back({kLseField, ToCord(std::move(values))});
  }
  return frame;
}

StatusOr<Result> DecodeResult(const Frame& frame) {
  ASSIGN_OR_RETURN(const v1::AttendResponse proto, Parse<v1::AttendResponse>(frame.fields));
  ASSIGN_OR_RETURN(const TensorShape shape, DecodeShape("o", proto.o_shape()));
  ASSIGN_OR_RETURN(Tensor o, MakeTensor("o", shape, frame.Bytes(kOField)));
  return Result{proto.first_token(), {std::move(o), {LseShape(shape), frame.Bytes(kLseField)}}};
}

Frame EncodeRead(const AttendRequest& request) {
  v1::ReadRequest proto;
  proto.set_cache(request.cache);
  proto.set_layer(request.layer);
  EncodeEntry(request.entries[0], *proto.mutable_entry());
  proto.set_form(EncodeEnum<v1::Fetch>(*request.fetch));
  return ToFrame(proto);
}

StatusOr<AttendRequest> DecodeRead(const Frame& frame) {
  v1::ReadRequest proto;
  RETURN_IF_ERROR(ParseRequest(frame, proto));
  ASSIGN_OR_RETURN(const auto form, DecodeOptionalEnum("form", proto.form(), Fetch::kAsStored));
  AttendRequest request;
  request.cache = proto.cache();
  request.layer = proto.layer();
  request.fetch = form.value_or(Fetch::k16Bit);
  request.entries = {DecodeEntry(*proto.mutable_entry(), request)};
  return request;
}

Frame Encode(const ReadPiece& piece) {
  v1::ReadResponse proto;
  proto.set_first_token(piece.first_token);
  return EncodeTokens(piece.tokens, proto);
}

StatusOr<ReadPiece> DecodeReadPiece(const Frame& frame) {
  ASSIGN_OR_RETURN(const v1::ReadResponse proto, Parse<v1::ReadResponse>(frame.fields));
  ASSIGN_OR_RETURN(KeysValues tokens, DecodeTokens(proto, frame));
  return ReadPiece{proto.first_token(), std::move(tokens)};
}

Frame Encode(const ShardRequest& request) {
  Scratch scratch;
  auto& proto = scratch.Make<v1::ShardRequest>();
  *proto.mutable_cache() = Encode(request.cache);
  for (const ShardEntry& entry : request.entries) {
    v1::ShardRequest::Entry& to = *proto.add_entries();
    to.set_sequence(entry.sequence);
    EncodeSpans(entry.writes, *to.mutable_writes());
    EncodeRange(entry.queries, *to.mutable_queries());
    for (const PositionRange range : entry.keys) EncodeRange(range, *to.add_keys());
    if (!entry.custom.empty()) EncodeRange(entry.custom, *to.mutable_custom_range());
    if (entry.lease != kDefaultLease) to.set_lease_ms(EncodeLease(entry.lease));
    to.set_free_before(entry.free_before);
  }
  if (request.fetch) proto.set_fetch(EncodeEnum<v1::Fetch>(*request.fetch));
  return EncodeWork(request, proto);
}

StatusOr<ShardRequest> DecodeShardRequest(const Frame& frame) {
  Scratch scratch;
  auto& proto = scratch.Make<v1::ShardRequest>();
  RETURN_IF_ERROR(ParseRequest(frame, proto));
  ShardRequest request;
  RETURN_IF_ERROR(DecodeWork(proto, frame, request));
  ASSIGN_OR_RETURN(request.cache, Decode(proto.cache()));
  request.out_dtype = request.out_dtype.value_or(DType::kFloat32);
  ASSIGN_OR_RETURN(request.fetch, DecodeOptionalEnum("fetch", proto.fetch(), Fetch::kAsStored));
  request.entries.reserve(proto.entries_size());
  for (v1::ShardRequest::Entry& entry : *proto.mutable_entries()) {
    const PositionRange queries{entry.queries().begin(), entry.queries().end()};
    request.entries.push_back({std::move(*entry.mutable_sequence()),
                               DecodeSpans(entry.writes()),
                               queries,
                               {},
                               DecodeCustomRange(entry, request, queries),
                               DecodeLease(entry.lease_ms()).value_or(kDefaultLease),
                               entry.free_before()});
    for (const v1::PositionRange& range : entry.keys())
      request.entries.back().keys.push_back({range.begin(), range.end()});
  }
  return request;
}

Frame Encode(const ShardReply& reply) {
  Scratch scratch;
  auto& proto = scratch.Make<v1::ShardResponse>();
  for (const Spans& covered : reply.covered) EncodeSpans(covered, *proto.add_covered()->mutable_spans());
  if (reply.tokens.k.shape.dim > 0) return EncodeTokens(reply.tokens, proto);
  EncodeShape(reply.state.o.shape, *proto.mutable_o_shape());
  Frame frame = ToFrame(proto);
  frame.tensors = {{kOField, reply.state.o.bytes}, {kLseField, reply.state.lse.bytes}};
  return frame;
}

StatusOr<ShardReply> DecodeShardReply(const Frame& frame) {
  Scratch scratch;
  auto& proto = scratch.Make<v1::ShardResponse>();
  RETURN_IF_ERROR(ParseInto(frame.fields, proto));
  ShardReply reply;
  if (proto.has_k_shape()) {
    ASSIGN_OR_RETURN(reply.tokens, DecodeTokens(proto, frame));
  } else {
    ASSIGN_OR_RETURN(const TensorShape shape, DecodeReplyShape("o_shape.dtype", proto.o_shape()));
    reply.state = {{shape, frame.Bytes(kOField)}, {LseShape(shape), frame.Bytes(kLseField)}};
  }
  reply.covered.reserve(proto.covered_size());
  for (const v1::Spans& covered : proto.covered()) reply.covered.push_back(DecodeSpans(covered.spans()));
  return reply;
}

}  // namespace shardattn::wire
