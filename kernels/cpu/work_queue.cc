#include "kernels/cpu/work_queue.h"

namespace shardattn::cpu {

WorkQueue::WorkQueue(int threads) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

WorkQueue::~WorkQueue() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

void WorkQueue::Add(int64_t count, std::move_only_function<void(int64_t)> body) {
  if (count == 0) return;
  std::unique_lock lock(mutex_);
  if (count == 1 && loops_.empty()) {
    lock.unlock();
    return body(0);
  }
  loops_.push_back({std::move(body), count});
  if (loops_.size() == 1) changed_.notify_one();
}

void WorkQueue::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    if (loops_.empty() && stopping_) return changed_.notify_all();
    if (loops_.empty() || loops_.front().started == loops_.front().count) {
      changed_.wait(lock);
      continue;
    }
    Loop& loop = loops_.front();
    const int64_t index = loop.started++;
    if (index == 0 && loop.count > 1) changed_.notify_all();
    lock.unlock();
    loop.body(index);
    lock.lock();
    if (++loop.finished == loop.count) loops_.pop_front();
  }
}

}  // namespace shardattn::cpu
