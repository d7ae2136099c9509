#pragma once

#include <chrono>
#include <mutex>
#include <shared_mutex>

namespace shardattn {

// For locks on a call's path. They are held for microseconds, and a thread that sleeps takes tens to wake, so
// this one tries for a while before it sleeps.
class Mutex {
 public:
  void lock() {
    if (!Spin([this] { return mutex_.try_lock(); })) mutex_.lock();
  }
  void lock_shared() {
    if (!Spin([this] { return mutex_.try_lock_shared(); })) mutex_.lock_shared();
  }
  void unlock() { mutex_.unlock(); }
  void unlock_shared() { mutex_.unlock_shared(); }

 private:
  template <class Attempt>
  static bool Spin(Attempt attempt) {
    if (attempt()) return true;
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
    while (std::chrono::steady_clock::now() < until) {
      if (attempt()) return true;
    }
    return false;
  }

  std::shared_mutex mutex_;
};

}  // namespace shardattn
