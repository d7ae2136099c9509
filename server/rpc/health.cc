#include <set>

#include "grpc/health/v1/health.pb.h"
#include "server/rpc/services.h"

namespace shardattn::rpc {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;
using Names = std::set<std::string>;

Task<Status> Report(Replier& replier, HealthCheckResponse::ServingStatus status, bool more) {
  HealthCheckResponse response;
  response.set_status(status);
  return replier.Send(wire::ToFrame(response), more);
}

Task<Status> Answer(const Names& names, bool watch, Context context, wire::Frame frame, Replier& replier) {
  CO_ASSIGN_OR_RETURN(const HealthCheckRequest request, wire::Parse<HealthCheckRequest>(frame.fields));
  const bool known = names.contains(request.service());
  if (!known && !watch) co_return absl::NotFoundError("this server has no such service");
  Cancellation& draining = replier.draining();
  if (!draining.cancelled()) {
    CO_RETURN_IF_ERROR(co_await Report(
        replier, known ? HealthCheckResponse::SERVING : HealthCheckResponse::SERVICE_UNKNOWN, watch));
    if (!watch) co_return absl::OkStatus();
    Condition changed;
    const Cancellation::Watch on_drain(draining, [&] { changed.NotifyAll(); });
    const Cancellation::Watch on_cancel(*context.cancellation, [&] { changed.NotifyAll(); });
    while (!draining.cancelled() && !context.cancellation->cancelled()) co_await changed.Wait();
  }
  co_return co_await Report(replier, HealthCheckResponse::NOT_SERVING, /*more=*/false);
}

}  // namespace

Service HealthService(const std::vector<Service>& services) {
  Names names = {""};
  for (const Service& service : services) names.insert(service.name);
  return {"grpc.health.v1.Health",
          {{"Check", std::bind_front(Answer, names, /*watch=*/false)},
           {"Watch", std::bind_front(Answer, names, /*watch=*/true)}}};
}

}  // namespace shardattn::rpc
