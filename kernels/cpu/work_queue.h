#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shardattn::cpu {

// The CPU's counterpart of a CUDA stream: loops run one after another, each spread over all threads.
// Thread-safe. The destructor finishes what is queued.
class WorkQueue {
 public:
  explicit WorkQueue(int threads);
  ~WorkQueue();

  // Queues body(0) … body(count - 1). A single step with nothing before it runs at once, on this thread.
  void Add(int64_t count, std::move_only_function<void(int64_t)> body);

  int threads() const { return static_cast<int>(threads_.size()); }

 private:
  struct Loop {
    std::move_only_function<void(int64_t)> body;
    int64_t count;
    int64_t started = 0;
    int64_t finished = 0;
  };

  void Work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Loop> loops_;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace shardattn::cpu
