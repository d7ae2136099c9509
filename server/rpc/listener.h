#pragma once

#include <memory>
#include <string>
#include <vector>

#include "proto/wire/event_loop.h"
#include "server/rpc/method.h"
#include "server/rpc/resources.h"

namespace shardattn::rpc {

// A gRPC server on one address, with its event loops and their threads. Connections are dealt to the loops.
class Listener {
 public:
  Listener(std::shared_ptr<Resources> resources, int loops, Duration poll_time);

  // Stops the threads. If Start() succeeded, Drain() has returned on every listener that shares the device.
  ~Listener();

  std::vector<wire::EventLoop*> loops() const;

  // Adds health and reflection to `services`. Returns the address, with the port that was chosen for port 0.
  StatusOr<std::string> Start(const std::string& address, std::vector<Service> services);

  // Reports NOT_SERVING and takes no more calls. Returns when those in flight have ended, or at `deadline`
  // have been cancelled, and each loop has run `cleanup`.
  void Drain(Time deadline, const std::function<Task<>(wire::EventLoop&)>& cleanup);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardattn::rpc
