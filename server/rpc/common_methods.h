// The methods that a merge service and a shard have in common.
#pragma once

#include "proto/wire/messages.h"
#include "proto/wire/sequences.h"
#include "server/rpc/method.h"

namespace shardattn::rpc {

inline Task<StatusOr<v1::Empty>> Reply(Task<Status> call) {
  CO_RETURN_IF_ERROR(co_await std::move(call));
  co_return v1::Empty();
}

template <class T, class Proto = decltype(wire::Encode(std::declval<T>()))>
Task<StatusOr<Proto>> Reply(Task<StatusOr<T>> call) {
  CO_ASSIGN_OR_RETURN(const T answer, co_await std::move(call));
  co_return wire::Encode(answer);
}

// For a RenewRequest or a ReleaseRequest. `call(context, cache, ids)` returns a Task<Status>.
template <class Request, class Call>
Method IdsMethod(std::string name, Call call) {
  return Unary<Request>(std::move(name),
                        [call](Context context, const Request& request) -> Task<StatusOr<v1::Empty>> {
                          const std::vector<std::string> sequences(std::from_range, request.sequences());
                          co_return co_await Reply(call(context, request.cache(), sequences));
                        });
}

template <class Caches, class Sequences>
std::vector<Method> WithCommonMethods(Caches& caches, Sequences& sequences, std::vector<Method> methods) {
  methods.insert(
      methods.end(),
      {Unary<v1::ListCachesRequest>(
           "ListCaches",
           [&](Context context, const auto& /*request*/) { return Reply(caches.ListCaches(context)); }),
       Unary<v1::DeleteCacheRequest>("DeleteCache",
                                     [&](Context context, const auto& request) {
                                       return Reply(caches.DeleteCache(context, request.name()));
                                     }),
       Unary<v1::ListSequencesRequest>("ListSequences",
                                       [&](Context context, const auto& request) {
                                         return Reply(sequences.ListSequences(context, request.cache(),
                                                                              request.after()));
                                       }),
       IdsMethod<v1::RenewRequest>("Renew", std::bind_front(&Sequences::Renew, &sequences)),
       IdsMethod<v1::ReleaseRequest>("Release", std::bind_front(&Sequences::Release, &sequences))});
  return methods;
}

}  // namespace shardattn::rpc
