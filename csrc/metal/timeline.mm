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
constexpr std::chrono::hours kMaxWait{24 * 365};  // keeps a deadline from overflowing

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

struct Timeline::FeedbackState {
  // Runs on Metal's feedback queue, so it must neither block for long nor throw.
  void receive(uint64_t serial, NSError* error) noexcept {
    const std::lock_guard lock(mutex);
    --unreported;
    if (!error) {
      out_of_order.insert(serial);
      while (out_of_order.erase(succeeded + 1)) ++succeeded;
    } else if (!failed()) {
      failure = concat("Metal failed submission ", serial, " with code ", error.code, " (",
                       describe(error), "): ", explain(error.code));
      drain_deadline = Clock::now() + kDrainTime;
      // The queue may never signal the event after a failure, so wake any thread that is blocked in
      // waitUntilSignaledValue.
      event.signaledValue = UINT64_MAX;
    }
    changed.notify_all();
  }

  bool failed() const { return !failure.empty(); }

  // Throws DeviceLost once every commit has delivered its feedback, or at `drain_deadline`. Returns
  // instead if `deadline` comes first.
  void raise_when_drained(std::unique_lock<std::mutex>& lock, Clock::time_point deadline) {
    changed.wait_until(lock, std::min(deadline, drain_deadline), [&] { return unreported == 0; });
    if (unreported == 0 || Clock::now() >= drain_deadline) fail(Errc::DeviceLost, failure);
  }

  // Never exposed to users: its value decides when memory may be reused.
  id<MTLSharedEvent> event;
  std::mutex mutex;  // guards the members below
  std::condition_variable changed;
  uint64_t succeeded = 0;           // every serial up to this one has reported success
  std::set<uint64_t> out_of_order;  // later serials that have reported success already
  size_t unreported = 0;            // commits whose feedback has not arrived
  std::string failure;              // the message of the first failed commit, or empty
  Clock::time_point drain_deadline;
};

Timeline::Timeline(id<MTLDevice> device, id<MTL4CommandQueue> queue)
    : queue_(queue), state_(std::make_shared<FeedbackState>()) {
  state_->event = require([device newSharedEvent], Errc::Unavailable, "a shared event");
}

void Timeline::commit(id<MTL4CommandBuffer> command_buffer, uint64_t serial) {
  const std::shared_ptr<FeedbackState> state = state_;
  {
    std::unique_lock lock(state->mutex);
    while (state->failed()) state->raise_when_drained(lock, Clock::time_point::max());
    ++state->unreported;
  }
  // New options for each commit: others report that a reused MTL4CommitOptions gives feedback only
  // for its first commit.
  MTL4CommitOptions* options = [MTL4CommitOptions new];
  [options addFeedbackHandler:^(id<MTL4CommitFeedback> feedback) {
    @autoreleasepool {
      state->receive(serial, feedback.error);
    }
  }];
  [queue_ commit:&command_buffer count:1 options:options];
  [queue_ signalEvent:state->event value:serial];
}

uint64_t Timeline::wait(uint64_t serial, std::chrono::nanoseconds timeout) {
  FeedbackState& state = *state_;
  const auto deadline = Clock::now() + std::min<std::chrono::nanoseconds>(timeout, kMaxWait);
  const auto reported = [&] { return state.succeeded >= serial || state.failed(); };

  std::unique_lock lock(state.mutex);
  if (timeout.count() > 0) {
    state.changed.wait_until(lock, deadline, reported);
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (!state.failed() && state.event.signaledValue < serial && left.count() > 0) {
      lock.unlock();
      [state.event waitUntilSignaledValue:serial timeoutMS:static_cast<uint64_t>(left.count())];
      lock.lock();
    }
  }
  if (!state.failed()) return std::min(state.succeeded, state.event.signaledValue);
  if (state.succeeded < serial) state.raise_when_drained(lock, deadline);
  return state.succeeded;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
