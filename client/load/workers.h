#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shardattn::load {

// Threads for work that blocks or takes long, and so may not run where calls are driven. Thread-safe.
class Workers {
 public:
  // `niceness` is how far below the process's priority they run.
  explicit Workers(int count, int niceness = 0);

  // Finishes the jobs first.
  ~Workers() { Drain(); }

  void Post(std::move_only_function<void()> job);

  // Waits until no job is queued or running.
  void Drain();

 private:
  void Work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::condition_variable idle_;
  std::deque<std::move_only_function<void()>> jobs_;
  size_t unfinished_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace shardattn::load
