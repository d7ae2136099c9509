#pragma once

#include <deque>
#include <map>
#include <string>

#include "absl/functional/function_ref.h"
#include "client/client.h"
#include "client/gpu.h"
#include "client/lane.h"
#include "client/lease_keeper.h"

namespace shardattn::client {

// A callback, and the future that it fulfils.
std::pair<Done, std::future<Status>> DoneWithFuture();

// A client's lanes to one merge service, and how work gets onto them. Thread-safe.
class Connection {
 public:
  // The work of one call. It starts on the lane that it is given.
  using Work = std::move_only_function<Task<Status>(Lane&)>;

  static StatusOr<std::shared_ptr<Connection>> Create(const std::string& address,
                                                      const ClientOptions& options);
  explicit Connection(Duration timeout);

  Time DeadlineFor(std::optional<Duration> timeout) const;
  size_t lanes() const { return lane_count_; }

  LeaseKeeper& leases() { return leases_; }

  StatusOr<std::shared_ptr<Gpu>> OpenGpu(int device);

  // After Close() the work is dropped, and the status is CANCELLED.
  Status Run(Work work);
  void Start(Work work, Done done);

  // Awaits piece(lane, i) for each i below `count`, a few at a time on each lane. It starts no more after a
  // failure, and returns the first.
  Task<Status> Spread(Lane& home, size_t count, absl::FunctionRef<Task<Status>(Lane&, size_t)> piece);

  // Cancels the work in flight, waits for it, and ends the threads.
  void Close();

 private:
  // Close() waits until each count has left.
  bool Enter(int count = 1);
  void Leave();
  Task<> Complete(Work work, Lane& lane, Done done);

  const Duration timeout_;
  std::deque<Lane> lanes_;
  size_t lane_count_ = 0;

  std::mutex mutex_;
  std::condition_variable idle_;
  std::map<int, std::shared_ptr<Gpu>> gpus_;
  int calls_ = 0;
  bool closed_ = false;

  LeaseKeeper leases_;
};

Status Renew(Connection& connection, const std::string& cache, const std::vector<std::string>& sequences);

}  // namespace shardattn::client
