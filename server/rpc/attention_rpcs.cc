#include "proto/wire/messages.h"
#include "server/merge/merge_service.h"
#include "server/rpc/common_methods.h"
#include "server/rpc/services.h"

namespace shardattn::rpc {
namespace {

// Of a large call, the server holds one piece of the result at a time.
constexpr size_t kMaxExpectedBytes = size_t{4} << 20;

Task<Status> AttendInPieces(MergeService& merge, Context context, wire::Frame frame, Replier& replier) {
  CO_ASSIGN_OR_RETURN(wire::AttendCall call, wire::DecodeAttendCall(std::exchange(frame, {})));
  const std::optional<Tensor>& q = call.request.q;
  const bool has_result = q.has_value();
  if (q)
    replier.Expect(std::min(
        StateBytes({DType::kFloat32, q->shape.rows(), 1, std::max<int64_t>(kMaxHeadDim, q->shape.dim)}),
        kMaxExpectedBytes));
  call.request.room = replier.room();
  if (call.request.room.on_gpu && call.lse_format.value_or(LseFormat()) != LseFormat()) {
    co_return Invalid("with header.on_gpu, lse_format must be base e and [tokens, heads]");
  }
  const auto send = [&](int64_t first_token, AttentionState state, bool last) {
    return replier.Send(wire::Encode({first_token, std::move(state)}, call.lse_format), !last);
  };
  CO_RETURN_IF_ERROR(co_await merge.Attend(context, std::move(call.request), send));
  if (has_result) co_return absl::OkStatus();
  co_return co_await replier.Send(std::move(frame), /*more=*/false);
}

Task<Status> AttendWhole(MergeService& merge, bool attends, size_t max_bytes, Context context,
                         wire::Frame frame, Replier& replier) {
  CO_ASSIGN_OR_RETURN(wire::AttendCall call, wire::DecodeAttendCall(std::exchange(frame, {})));
  if (call.request.q.has_value() != attends)
    co_return Invalid(attends ? "q_shape must be given; Append only stores" : "Append takes no q");
  if (attends) {
    CO_ASSIGN_OR_RETURN(const auto cache, co_await merge.catalog().Find(context, call.request.cache));
    if (const size_t bytes = call.request.ResultBytes(cache->spec); bytes > max_bytes) {
      co_return Error(StatusCode::kResourceExhausted, "the result would take ", bytes,
                      " bytes, and a message may have ", max_bytes,
                      " (--max_message_mib); AttendStream sends it in pieces");
    }
  }
  wire::Result result;
  const auto collect = [&](int64_t /*first_token*/, AttentionState state, bool /*last*/) -> Task<Status> {
    result.state.Append(state);
    co_return absl::OkStatus();
  };
  CO_RETURN_IF_ERROR(co_await merge.Attend(context, std::move(call.request), collect));
  if (attends) frame = wire::Encode(result, call.lse_format);
  co_return co_await replier.Send(std::move(frame), /*more=*/false);
}

Task<Status> Read(MergeService& merge, Context context, wire::Frame frame, Replier& replier) {
  CO_ASSIGN_OR_RETURN(AttendRequest request, wire::DecodeRead(frame));
  replier.Expect(kMaxExpectedBytes);
  const auto send = [&](int64_t first_token, KeysValues tokens, bool last) {
    return replier.Send(wire::Encode(wire::ReadPiece{first_token, std::move(tokens)}), !last);
  };
  co_return co_await merge.Read(context, std::move(request), send);
}

Task<StatusOr<v1::GetUsageResponse>> GetUsage(Catalog& catalog, Context context,
                                              const v1::GetCacheRequest& request) {
  CO_ASSIGN_OR_RETURN(const std::vector<CacheUsage> shards,
                      co_await catalog.GetUsage(context, request.name()));
  v1::GetUsageResponse response;
  for (const CacheUsage& usage : shards) *response.add_shards() = wire::Encode(usage);
  co_return response;
}

Task<StatusOr<v1::Cache>> CreateCacheEverywhere(Catalog& catalog, Context context, const v1::Cache& request) {
  CO_ASSIGN_OR_RETURN(const CacheSpec cache, wire::Decode(request));
  CO_RETURN_IF_ERROR(co_await catalog.Create(context, cache));
  co_return wire::Encode(cache);
}

Task<StatusOr<v1::Cache>> GetCache(Catalog& catalog, Context context, const v1::GetCacheRequest& request) {
  CO_ASSIGN_OR_RETURN(const auto cache, co_await catalog.Reload(context, request.name()));
  co_return wire::Encode(cache->spec);
}

Task<StatusOr<v1::ListShardsResponse>> ListShards(Catalog& catalog, Context /*context*/,
                                                  const v1::ListShardsRequest& /*request*/) {
  co_return wire::Encode(catalog.shards().List());
}

Task<StatusOr<v1::Empty>> ForkEverywhere(Sequences& sequences, Context context,
                                         const v1::ForkRequest& request) {
  const ForkRequest fork = wire::Decode(request);
  co_return co_await Reply(sequences.Fork(context, request.cache(), fork));
}

}  // namespace

Service AttentionRpcs(MergeService& merge, size_t max_message_bytes, bool one_own_shard) {
  Catalog& catalog = merge.catalog();
  Sequences& sequences = merge.sequences();
  const auto get = [&](Context context, const v1::GetSequenceRequest& request) {
    return Reply(sequences.Get(context, request.cache(), request.sequence()));
  };
  const auto truncate = [&](Context context, const v1::TruncateRequest& request) {
    return Reply(
        sequences.Truncate(context, request.cache(), request.sequence(), request.length(), request.epoch()));
  };
  const auto move = [&](Context context, const v1::MoveRequest& request) {
    return Reply(sequences.Move(context, request.cache(), request.sequence(), request.shard()));
  };
  std::vector<Method> methods = {
      Unary<v1::Cache>("CreateCache", std::bind_front(CreateCacheEverywhere, std::ref(catalog))),
      Unary<v1::GetCacheRequest>("GetCache", std::bind_front(GetCache, std::ref(catalog))),
      Unary<v1::GetCacheRequest>("GetUsage", std::bind_front(GetUsage, std::ref(catalog))),
      Unary<v1::ListShardsRequest>("ListShards", std::bind_front(ListShards, std::ref(catalog))),
      Unary<v1::GetSequenceRequest>("GetSequence", get),
      Unary<v1::ForkRequest>("Fork", std::bind_front(ForkEverywhere, std::ref(sequences))),
      Unary<v1::TruncateRequest>("Truncate", truncate),
      Unary<v1::MoveRequest>("Move", move),
      {"Attend", std::bind_front(AttendWhole, std::ref(merge), /*attends=*/true, max_message_bytes)},
      {"Append", std::bind_front(AttendWhole, std::ref(merge), /*attends=*/false, max_message_bytes)},
      {"Read", std::bind_front(Read, std::ref(merge))},
      {"ReadStream", std::bind_front(Read, std::ref(merge)), Method::Kind::kCallStream},
      {"AttendStream", std::bind_front(AttendInPieces, std::ref(merge)), Method::Kind::kCallStream,
       /*takes_gpu_tensors=*/one_own_shard}};
  return {wire::kAttentionService, WithCommonMethods(catalog, sequences, std::move(methods))};
}

}  // namespace shardattn::rpc
