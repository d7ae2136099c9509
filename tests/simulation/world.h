// One thread, one clock and one source of chance, so that a seed gives the same run every time.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <random>

#include "base/context.h"

namespace shardattn::testing {

class World final : public Executor {
 public:
  explicit World(uint64_t seed) : random_(seed) {}

  Time Now() const override { return now_; }
  void Post(std::move_only_function<void()> callback) override { After({}, std::move(callback)); }
  void PollUntil(std::move_only_function<bool()> /*done*/) override { std::abort(); }

  void After(Duration time, std::move_only_function<void()> callback) {
    events_.emplace(now_ + time, std::move(callback));
  }

  // Returns false if nothing is left to happen.
  bool Step() {
    const std::optional<Time> timer = NextTimer();
    if (timer && (events_.empty() || *timer < events_.begin()->first)) {
      if (*timer == Time::max()) return false;
      now_ = std::max(now_, *timer);
      RunTimers(now_);
    } else if (!events_.empty()) {
      auto event = events_.extract(events_.begin());
      now_ = event.key();
      event.mapped()();
    } else {
      return false;
    }
    return true;
  }

  Context Forever() { return {this, Time::max(), &never_}; }

  uint64_t Bits() { return random_(); }
  int Below(size_t limit) { return static_cast<int>(random_() % limit); }
  bool OneIn(int count) { return Below(count) == 0; }
  Duration UpTo(Duration limit) { return Duration(random_() % limit.count()); }

  // Whether messages are being lost and repeated.
  bool faulty = false;

  // Mostly tens of microseconds, but often enough milliseconds that messages overtake whole calls.
  Duration Latency() { return UpTo(std::chrono::microseconds(OneIn(12) ? 6000 : 100)); }

  // Sends a request over the network. `serve(context)` runs at the other end, and is kept until it has ended.
  template <class T>
  Task<T> Call(Context context, std::function<Task<T>(Context)> serve) {
    CO_RETURN_IF_ERROR(context.Check());
    const auto reply = std::make_shared<Reply<T>>();
    const auto fault = [&] { return faulty && OneIn(150); };
    const auto lose = [&] {
      if (OneIn(3)) return;  // In silence.
      After(Latency(), [reply] { reply->Set(absl::UnavailableError("the connection broke")); });
    };
    const Duration timeout = context.deadline - now_;
    const auto deliver = [&](Duration delay, std::shared_ptr<Reply<T>> to) {
      After(delay, [=, this] { Serve(serve, Forever().Within(std::min(timeout, kLongestCall)), to); });
    };
    if (fault()) {
      lose();
    } else if (fault()) {
      deliver(Latency(), nullptr);
      lose();
    } else {
      deliver(fault() ? UpTo(kLongestDelay) : Latency(), reply);
    }
    if (fault()) deliver(OneIn(2) ? Latency() : UpTo(kLongestDelay), nullptr);

    const auto give_up = [reply, context] { reply->Set(context.Check()); };
    const Timer timer(*this, context.deadline, give_up);
    const Cancellation::Watch watch(*context.cancellation, [this, give_up] { Post(give_up); });
    co_return co_await reply->result;
  }

  static constexpr Duration kLongestDelay = std::chrono::seconds(3);
  static constexpr Duration kLongestCall = std::chrono::seconds(30);

 private:
  template <class T>
  struct Reply {
    void Set(T value) {
      if (!std::exchange(set, true)) result.Set(std::move(value));
    }
    Completion<T> result;
    bool set = false;
  };

  template <class T>
  Detached Serve(std::function<Task<T>(Context)> serve, Context context, std::shared_ptr<Reply<T>> reply) {
    T result = co_await serve(context);
    if (reply != nullptr)
      After(Latency(), [reply, result = std::move(result)]() mutable { reply->Set(std::move(result)); });
  }

  Time now_;
  std::multimap<Time, std::move_only_function<void()>> events_;
  std::mt19937_64 random_;
  Cancellation never_;
};

}  // namespace shardattn::testing
