// The methods that a merge service's catalog and a shard have in common.
#pragma once

#include "proto/wire/messages.h"
#include "server/rpc/method.h"

namespace shardattn::rpc {

template <class Caches>
Method ListCachesMethod(Caches& caches) {
  return Unary<v1::ListCachesRequest>(
      "ListCaches",
      [&](Context context,
          const v1::ListCachesRequest& /*request*/) -> Task<StatusOr<v1::ListCachesResponse>> {
        CO_ASSIGN_OR_RETURN(const std::vector<CacheSpec> specs, co_await caches.ListCaches(context));
        co_return wire::Encode(specs);
      });
}

template <class Caches>
Method DeleteCacheMethod(Caches& caches) {
  return Unary<v1::DeleteCacheRequest>(
      "DeleteCache",
      [&](Context context, const v1::DeleteCacheRequest& request) -> Task<StatusOr<v1::Empty>> {
        CO_RETURN_IF_ERROR(co_await caches.DeleteCache(context, request.name()));
        co_return v1::Empty();
      });
}

template <class Caches>
Method ReleaseMethod(Caches& caches) {
  return Unary<v1::ReleaseRequest>(
      "Release", [&](Context context, const v1::ReleaseRequest& request) -> Task<StatusOr<v1::Empty>> {
        const std::vector<std::string> sequences(request.sequences().begin(), request.sequences().end());
        CO_RETURN_IF_ERROR(co_await caches.Release(context, request.cache(), sequences));
        co_return v1::Empty();
      });
}

}  // namespace shardattn::rpc
