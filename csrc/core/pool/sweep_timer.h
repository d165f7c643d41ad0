// When a device looks for memory that it keeps for reuse and has stopped using.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>

#include "core/base/notifier.h"

namespace ferrule {

// Whoever keeps memory requests a sweep, and a sweep that leaves some requests the next. So a busy
// device sweeps once a period, and an idle one with nothing left to free never wakes.
class SweepTimer {
 public:
  static constexpr std::chrono::seconds kPeriod{1};

  // Rung at a request, for the one thread that sweeps.
  const std::shared_ptr<Notifier>& notifier() const { return notifier_; }

  // Any thread may call it, with any lock held. It costs one load while a request stands.
  void request() {
    if (!requested_.load(std::memory_order_relaxed) && !requested_.exchange(true))
      notifier_->notify();
  }

  // Whether to sweep now. That ends the request.
  bool take_due() {
    if (!due_ || Clock::now() < *due_) return false;
    due_.reset();
    return requested_.exchange(false);
  }

  // `nap`, or less if a sweep is due sooner.
  std::chrono::nanoseconds shorten(std::chrono::nanoseconds nap) {
    if (!requested_) return nap;
    const Clock::time_point now = Clock::now();
    if (!due_) due_ = now + kPeriod;
    return std::clamp<std::chrono::nanoseconds>(*due_ - now, {}, nap);
  }

 private:
  using Clock = std::chrono::steady_clock;

  const std::shared_ptr<Notifier> notifier_ = std::make_shared<Notifier>();
  std::atomic<bool> requested_ = false;
  std::optional<Clock::time_point> due_;  // the sweeping thread's own
};

}  // namespace ferrule
