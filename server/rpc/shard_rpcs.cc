#include "proto/wire/messages.h"
#include "server/rpc/common_methods.h"
#include "server/rpc/services.h"
#include "server/shard/shard.h"

namespace shardattn::rpc {
namespace {

Task<Status> Attend(Shard& shard, Context context, wire::Frame frame, Replier& replier) {
  CO_ASSIGN_OR_RETURN(ShardRequest request, wire::DecodeShardRequest(frame));
  replier.Expect(request.ReplyBytes());
  request.room = replier.room();
  CO_ASSIGN_OR_RETURN(const ShardReply reply, co_await shard.Attend(context, request));
  co_return co_await replier.Send(wire::Encode(reply), /*more=*/false);
}

Task<StatusOr<v1::CreateShardCacheResponse>> CreateCache(Shard& shard, Context context,
                                                         const v1::CreateShardCacheRequest& request) {
  CO_ASSIGN_OR_RETURN(const CacheSpec cache, wire::Decode(request.cache()));
  CO_ASSIGN_OR_RETURN(const bool created, co_await shard.CreateCache(context, cache, request.restore()));
  v1::CreateShardCacheResponse response;
  response.set_created(created);
  co_return response;
}

Task<StatusOr<v1::GetStateResponse>> GetState(Shard& shard, Context context,
                                              const v1::GetStateRequest& request) {
  const Poll poll{request.watcher(), request.stranded()};
  co_return co_await Reply(shard.GetState(context, poll));
}

Task<StatusOr<v1::ListHoldingsResponse>> ListHoldings(Shard& shard, Context context,
                                                      const v1::ListHoldingsRequest& request) {
  CO_ASSIGN_OR_RETURN(const CacheSpec cache, wire::Decode(request.cache()));
  const std::vector<std::string> sequences(std::from_range, request.sequences());
  CO_ASSIGN_OR_RETURN(const std::vector<Holding> holdings,
                      co_await shard.ListHoldings(context, cache, sequences));
  v1::ListHoldingsResponse response;
  for (const Holding& holding : holdings) *response.add_holdings() = wire::Encode(holding);
  co_return response;
}

Task<StatusOr<v1::Holding>> Fork(Shard& shard, Context context, const v1::ShardForkRequest& request) {
  CO_ASSIGN_OR_RETURN(const CacheSpec cache, wire::Decode(request.cache()));
  const ForkRequest fork = wire::Decode(request.fork());
  co_return co_await Reply(shard.Fork(context, cache, fork));
}

Task<StatusOr<v1::Offer>> MakeOffer(Shard& shard, Context context, const v1::MakeOfferRequest& request) {
  CO_ASSIGN_OR_RETURN(const CacheSpec cache, wire::Decode(request.cache()));
  co_return co_await Reply(shard.MakeOffer(context, cache, request.sequence(), request.from()));
}

Task<StatusOr<v1::AdoptResponse>> Adopt(Shard& shard, Context context, const v1::AdoptRequest& request) {
  CO_ASSIGN_OR_RETURN(const CacheSpec cache, wire::Decode(request.cache()));
  const Offer offer = wire::Decode(request.offer());
  CO_ASSIGN_OR_RETURN(const LayerSpans lacking,
                      co_await shard.Adopt(context, cache, request.sequence(), offer));
  v1::AdoptResponse response;
  wire::EncodeLayers(lacking, *response.mutable_layers());
  co_return response;
}

Task<StatusOr<v1::Empty>> Erase(Shard& shard, Context context, const v1::EraseRequest& request) {
  CO_ASSIGN_OR_RETURN(const CacheSpec cache, wire::Decode(request.cache()));
  std::vector<Erasure> erasures;
  for (const v1::EraseRequest::Erasure& erasure : request.erasures())
    erasures.push_back(wire::Decode(erasure));
  co_return co_await Reply(shard.Erase(context, cache, erasures));
}

}  // namespace

Service ShardRpcs(Shard& shard) {
  const auto undo = [&](Context context, const v1::DeleteCacheRequest& request) {
    return Reply(shard.UndoCreateCache(context, request.name()));
  };
  const auto usage = [&](Context context, const v1::GetCacheRequest& request) {
    return Reply(shard.GetUsage(context, request.name()));
  };
  std::vector<Method> methods = {
      Unary<v1::GetStateRequest>("GetState", std::bind_front(GetState, std::ref(shard))),
      Unary<v1::CreateShardCacheRequest>("CreateCache", std::bind_front(CreateCache, std::ref(shard))),
      Unary<v1::DeleteCacheRequest>("UndoCreateCache", undo),
      Unary<v1::GetCacheRequest>("GetUsage", usage),
      Unary<v1::ListHoldingsRequest>("ListHoldings", std::bind_front(ListHoldings, std::ref(shard))),
      Unary<v1::ShardForkRequest>("Fork", std::bind_front(Fork, std::ref(shard))),
      Unary<v1::MakeOfferRequest>("MakeOffer", std::bind_front(MakeOffer, std::ref(shard))),
      Unary<v1::AdoptRequest>("Adopt", std::bind_front(Adopt, std::ref(shard))),
      Unary<v1::EraseRequest>("Erase", std::bind_front(Erase, std::ref(shard))),
      {"Attend", std::bind_front(Attend, std::ref(shard)), Method::Kind::kCallStream}};
  return {wire::kShardService, WithCommonMethods(shard, shard, std::move(methods))};
}

}  // namespace shardattn::rpc
