#include "client/load/workers.h"

#include <sys/resource.h>

#include <utility>

namespace shardattn::load {

Workers::Workers(int count, int niceness) {
  for (int i = 0; i < count; ++i) {
    threads_.emplace_back([this, niceness](const std::stop_token& stop) {
      // On Linux this affects the calling thread alone.
      setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + niceness);
      Work(stop);
    });
  }
}

void Workers::Post(std::move_only_function<void()> job) {
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  ++unfinished_;
  posted_.notify_one();
}

void Workers::Drain() {
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [this] { return unfinished_ == 0; });
}

void Workers::Work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [this] { return !jobs_.empty(); })) {
    std::move_only_function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    std::exchange(job, nullptr)();
    lock.lock();
    if (--unfinished_ == 0) idle_.notify_all();
  }
}

}  // namespace shardattn::load
