#include "metal/timeline.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <set>

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kDrainTime{5};
constexpr std::chrono::hours kLongestWait{24 * 365};  // keeps a deadline from overflowing

const char* explain(NSInteger code) {
  switch (code) {
    case MTL4CommandQueueErrorTimeout:
      return "it ran too long or touched invalid memory; shorten long kernels and check native "
             "ones";
    case MTL4CommandQueueErrorOutOfMemory: return "its memory did not fit; free some tensors";
    case MTL4CommandQueueErrorNotPermitted:
    case MTL4CommandQueueErrorAccessRevoked: return "macOS denies this process the GPU; restart it";
    default: return "run with MTL_DEBUG_LAYER=1 MTL_SHADER_VALIDATION=1 to learn more";
  }
}

}  // namespace

struct Timeline::Reports {
  // Runs on Metal's feedback queue, so it must neither block for long nor throw.
  void receive(uint64_t serial, NSError* error) noexcept {
    const std::lock_guard lock(mutex);
    --unreported;
    if (!error) {
      early.insert(serial);
      while (early.erase(succeeded + 1)) ++succeeded;
    } else if (!failed()) {
      fault = concat("Metal failed submission ", serial, " with code ", error.code, " (",
                     describe(error), "): ", explain(error.code));
      drain_deadline = Clock::now() + kDrainTime;
      // The queue may never signal again, and a waiter may be asleep on the event.
      event.signaledValue = UINT64_MAX;
    }
    changed.notify_all();
  }

  bool failed() const { return !fault.empty(); }

  // Throws the fault once the queue has drained, or returns at `deadline`.
  void raise_when_drained(std::unique_lock<std::mutex>& lock, Clock::time_point deadline) {
    changed.wait_until(lock, std::min(deadline, drain_deadline), [&] { return unreported == 0; });
    if (unreported == 0 || Clock::now() >= drain_deadline) fail(Errc::DeviceLost, fault);
  }

  id<MTLSharedEvent> event;  // private, since its value frees memory
  std::mutex mutex;
  std::condition_variable changed;
  uint64_t succeeded = 0;    // every serial up to this one has reported success
  std::set<uint64_t> early;  // those that did so out of turn
  size_t unreported = 0;
  std::string fault;
  Clock::time_point drain_deadline;
};

Timeline::Timeline(id<MTLDevice> device, id<MTL4CommandQueue> queue)
    : queue_(queue), reports_(std::make_shared<Reports>()) {
  reports_->event = require([device newSharedEvent], Errc::Unavailable, "a shared event");
}

void Timeline::commit(id<MTL4CommandBuffer> commands, uint64_t serial) {
  const std::shared_ptr<Reports> reports = reports_;
  {
    std::unique_lock lock(reports->mutex);
    while (reports->failed()) reports->raise_when_drained(lock, Clock::time_point::max());
    ++reports->unreported;
  }
  // Options that are used again report only their first commit.
  MTL4CommitOptions* options = [MTL4CommitOptions new];
  [options addFeedbackHandler:^(id<MTL4CommitFeedback> feedback) {
    @autoreleasepool {
      reports->receive(serial, feedback.error);
    }
  }];
  [queue_ commit:&commands count:1 options:options];
  [queue_ signalEvent:reports->event value:serial];
}

uint64_t Timeline::wait(uint64_t serial, std::chrono::nanoseconds timeout) {
  Reports& reports = *reports_;
  const auto deadline = Clock::now() + std::min<std::chrono::nanoseconds>(timeout, kLongestWait);
  const auto reported = [&] { return reports.succeeded >= serial || reports.failed(); };

  std::unique_lock lock(reports.mutex);
  if (timeout.count() > 0) {
    reports.changed.wait_until(lock, deadline, reported);
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (!reports.failed() && reports.event.signaledValue < serial && left.count() > 0) {
      lock.unlock();
      [reports.event waitUntilSignaledValue:serial timeoutMS:static_cast<uint64_t>(left.count())];
      lock.lock();
    }
  }
  if (!reports.failed()) return std::min(reports.succeeded, reports.event.signaledValue);
  if (reports.succeeded < serial) reports.raise_when_drained(lock, deadline);
  return reports.succeeded;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
