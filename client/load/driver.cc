#include "client/load/driver.h"

#include <set>

#include "client/load/arrivals.h"
#include "client/load/progress.h"
#include "client/load/scheduler.h"
#include "client/load/usage.h"

namespace shardattn::load {
namespace {

using std::chrono::milliseconds;

// How soon a signal, a wrong answer or a verifier that has caught up is noticed.
constexpr Duration kTick = milliseconds(20);

// After a failure in a closed loop, so that a dead server is not called in a tight loop.
constexpr Duration kRest = milliseconds(100);

// The timeline's steps start at the first, and double whenever it has reached the second.
constexpr Duration kFirstMomentGap = milliseconds(250);
constexpr size_t kMaxMoments = 256;

class Driver {
 public:
  Driver(const Rig& rig, const Load& load)
      : rig_(rig),
        plan_(rig.plan),
        load_(load),
        verifier_(rig.oracle, plan_.verification),
        requests_(load.concurrency) {
    for (int32_t slot = 0; slot < load.concurrency; ++slot) free_slots_.insert(slot);
  }

  Point Run() {
    Counts counts;
    Status status;
    {
      Scheduler scheduler({plan_, rig_.trace, rig_.caches, recorder_, verifier_}, rig_.prefixes,
                          load_.concurrency, [this](const Request& request) { Ended(request); });
      status = Dispatch(scheduler);
      stopped_ = Now();
      timeline_.push_back({Totals(), PeakMemoryBytes()});
      counts = timeline_.back().counts - warm_counts_.value_or(Counts());
    }
    CountUnserved();
    const PhaseChecks checks = verifier_.Finish();
    status.Update(Trouble());
    if (status.ok() && recorder_.calls == 0 && !recorder_.first_failure().ok())
      status = Explain("no call succeeded; the first failed with ", recorder_.first_failure());
    // A wrong answer matters more than whatever else went wrong.
    if (!verifier_.status().ok()) status = verifier_.status();
    return {load_,
            status,
            counts,
            arrivals_counted_,
            recorder_.latencies(),
            recorder_.failures(),
            abandoned_,
            checks,
            std::move(timeline_)};
  }

 private:
  static Status Explain(const char* what, const Status& status) {
    return Error(status.code(), what, absl::StatusCodeToString(status.code()), ": ", status.message());
  }

  Status Trouble() const {
    RETURN_IF_ERROR(verifier_.status());
    if (rig_.interrupted) return absl::CancelledError("interrupted");
    const Status failure = recorder_.first_failure();
    return plan_.keep_going || failure.ok() ? absl::OkStatus() : Explain("a call failed with ", failure);
  }

  bool MoreToCome() const { return arrivals_.taken() < plan_.requests.value_or(INT64_MAX); }

  Status Dispatch(Scheduler& scheduler) {
    Progress progress(plan_, load_);
    for (Time now = Now(); now < end_; now = Now()) {
      RETURN_IF_ERROR(Trouble());
      Observe(now, progress);

      std::unique_lock lock(mutex_);
      for (; !resting_.empty() && resting_.front().first <= now; resting_.pop_front())
        free_slots_.insert(resting_.front().second);
      if (!MoreToCome() && free_slots_.size() + resting_.size() == requests_.size()) break;
      const bool has_room = MoreToCome() && !free_slots_.empty() && !verifier_.behind();
      if (!has_room || arrivals_.planned() > now) {
        slot_freed_.wait_until(lock, std::min({now + kTick, warm_counts_ ? end_ : warm_,
                                               has_room ? arrivals_.planned() : end_}));
        continue;
      }
      // The lowest, so that batches fill up.
      const int32_t slot = free_slots_.extract(free_slots_.begin()).value();
      lock.unlock();
      Request& request = requests_[slot] = arrivals_.Take();
      request.slot = slot;
      if (!load_.open()) request.planned = now;
      if (request.planned >= warm_) ++arrivals_counted_;
      scheduler.Start(request);
    }
    return absl::OkStatus();
  }

  void Ended(const Request& request) {
    const std::scoped_lock lock(mutex_);
    if (request.failed) ++abandoned_;
    if (request.failed && !load_.open()) {
      resting_.emplace_back(Now() + kRest, request.slot);
    } else {
      free_slots_.insert(request.slot);
    }
    slot_freed_.notify_one();
  }

  Counts Totals() const {
    Counts counts = recorder_.counts();
    counts.seconds = Seconds(Now() - start_);
    counts.cpu_seconds = ProcessCpuSeconds() - cpu_at_start_ - verifier_.cpu_seconds();
    return counts;
  }

  void Observe(Time now, Progress& progress) {
    if (!warm_counts_ && now >= warm_) warm_counts_ = Totals();
    if (progress.Due(now)) progress.Show(Totals(), recorder_.latency(Metric::kPerToken));
    if (now < next_moment_) return;
    timeline_.push_back({Totals(), PeakMemoryBytes()});
    if (timeline_.size() == kMaxMoments) {
      for (size_t i = 0; i < kMaxMoments / 2; ++i) timeline_[i] = timeline_[2 * i + 1];
      timeline_.resize(kMaxMoments / 2);
      moment_gap_ *= 2;
    }
    next_moment_ = now + moment_gap_;
  }

  // Leaving out the requests that were still waiting for their first token would hide an overload. So each
  // counts with its wait so far, unless that is below the median and would only flatter the result.
  void CountUnserved() {
    const double median = recorder_.latency(Metric::kFirstToken).Percentile(50);
    const auto count = [&](Time planned) {
      if (std::isnan(median) || Seconds(stopped_ - planned) > median)
        recorder_.AddLatency(Metric::kFirstToken, planned, stopped_);
    };
    for (const Request& request : requests_) {
      if (!request.failed && request.length < request.prompt_end) count(request.planned);
    }
    while (load_.open() && MoreToCome() && arrivals_.planned() < stopped_) {
      const Time planned = arrivals_.Take().planned;
      if (planned >= warm_) ++arrivals_counted_;
      count(planned);
    }
  }

  const Rig& rig_;
  const Plan& plan_;
  const Load load_;
  Verifier verifier_;
  std::vector<Request> requests_;  // One for each slot.

  const double cpu_at_start_ = ProcessCpuSeconds();
  const Time start_ = Now();
  const Time warm_ = start_ + plan_.warmup;
  const Time end_ = plan_.duration ? warm_ + *plan_.duration : Time::max();
  Time stopped_;
  Recorder recorder_{warm_};
  Arrivals arrivals_{plan_.workload, rig_.trace, load_.rate, start_};
  int64_t arrivals_counted_ = 0;
  std::optional<Counts> warm_counts_;

  std::vector<Moment> timeline_;
  Duration moment_gap_ = kFirstMomentGap;
  Time next_moment_ = start_ + moment_gap_;

  std::mutex mutex_;
  std::condition_variable slot_freed_;
  std::set<int32_t> free_slots_;
  std::deque<std::pair<Time, int32_t>> resting_;  // Slots, and when they are free.
  int64_t abandoned_ = 0;
};

}  // namespace

Point Drive(const Rig& rig, const Load& load) { return Driver(rig, load).Run(); }

}  // namespace shardattn::load
