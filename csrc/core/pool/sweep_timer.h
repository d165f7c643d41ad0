// Times the sweeps, which free the memory that a device keeps for reuse and has stopped using.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>

#include "core/base/notifier.h"

namespace ferrule {

// A pool requests a sweep when it keeps memory, and again if a sweep leaves memory behind. So a
// busy device sweeps once per period, and an idle device with nothing left to free never wakes.
// Only the sweeping thread, which is the queue's monitor, may call `take_due` and `shorten`.
class SweepTimer {
 public:
  static constexpr std::chrono::seconds kPeriod{1};

  // Notified at each new request, to wake the sweeping thread.
  const std::shared_ptr<Notifier>& notifier() const { return notifier_; }

  // Any thread may call it, with any lock held. It costs one load if a request is pending.
  void request() {
    if (!requested_.load(std::memory_order_relaxed) && !requested_.exchange(true))
      notifier_->notify();
  }

  // Whether to sweep now. If so, the request is cleared.
  bool take_due() {
    if (!due_ || Clock::now() < *due_) return false;
    due_.reset();
    return requested_.exchange(false);
  }

  // How long to sleep: `nap`, or less if a sweep is due sooner. The first call after a request
  // schedules the sweep, for kPeriod from now.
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
  std::optional<Clock::time_point> due_;  // used only by the sweeping thread
};

}  // namespace ferrule
