#include "metal/timeline.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kDrainTime{5};
constexpr std::chrono::hours kMaxWait{24 * 365};  // keeps a deadline from overflowing

const char* explain(Cause cause) {
  switch (cause) {
    case Cause::Timeout:
      return "it ran too long or touched invalid memory; check native kernels, shorten long loops, "
             "set FERRULE_METAL_MAX_WORK=1e10 for shorter command buffers, or set "
             "AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1 for a more patient watchdog";
    case Cause::PageFault: return "it touched invalid memory; check native and unchecked kernels";
    case Cause::OutOfMemory: return "its memory did not fit; free some tensors";
    case Cause::Denied: return "macOS denies this process the GPU; restart it";
    default: return "run with MTL_DEBUG_LAYER=1 MTL_SHADER_VALIDATION=1 to learn more";
  }
}

}  // namespace

struct Timeline::State {
  struct CommandBuffer {
    uint64_t ends_serial;  // 0 unless it is the last of its submission
    Interval* timing;
    std::optional<Interval> ran = {};  // set once it has reported success
  };

  bool failed() const { return !failure.empty(); }

  void lose(const std::string& reason) {
    if (failed()) return;
    failure = reason;
    drain_deadline = Clock::now() + kDrainTime;
  }

  void retire_in_order() {
    for (; !pending.empty() && pending.front().ran; pending.pop_front(), ++retired) {
      const auto& [ends_serial, timing, ran] = pending.front();
      if (ends_serial) succeeded = ends_serial;
      if (!timing || failed()) continue;  // a lost device may have freed `timing`
      // A command buffer may start while it still waits for the one before, so time must not go
      // back.
      latest = std::max(latest, ran->begin);
      if (!timing->end) timing->begin = latest;
      timing->end = latest = std::max(latest, ran->end);
    }
  }

  // Throws DeviceLost once every command buffer has reported, or at `drain_deadline`. Returns
  // instead if `deadline` comes first.
  void raise_when_drained(std::unique_lock<std::mutex>& lock, Clock::time_point deadline) {
    changed.wait_until(lock, std::min(deadline, drain_deadline), [&] { return unreported == 0; });
    if (unreported == 0 || Clock::now() >= drain_deadline) fail(Errc::DeviceLost, failure);
  }

  std::mutex mutex;  // guards the members below
  std::condition_variable changed;
  std::deque<CommandBuffer> pending;  // from the first that has not reported success
  uint64_t retired = 0;               // the command buffers before those
  uint64_t succeeded = 0;             // every serial up to this one has reported success
  uint64_t latest = 0;                // the latest time so far, in nanoseconds
  size_t unreported = 0;
  std::string failure;  // the message of the first failure, or empty
  Clock::time_point drain_deadline;
};

void Timeline::Receipt::deliver(NSError* error, Cause cause, double began,
                                double ended) const noexcept {
  const std::lock_guard lock(state->mutex);
  --state->unreported;
  if (state->failed()) state->drain_deadline = Clock::now() + kDrainTime;
  if (error) {
    state->lose(concat("Metal failed submission ", serial, " with code ", error.code, " (",
                       describe(error), "): ", explain(cause)));
  } else {
    state->pending[number - state->retired].ran = {uint64_t(began * 1e9), uint64_t(ended * 1e9)};
    state->retire_in_order();
  }
  state->changed.notify_all();
}

Timeline::Timeline() : state_(std::make_shared<State>()) {}

Timeline::Receipt Timeline::expect(uint64_t serial, bool is_last, Interval* timing) {
  std::unique_lock lock(state_->mutex);
  while (state_->failed()) state_->raise_when_drained(lock, Clock::time_point::max());
  state_->pending.push_back({is_last ? serial : 0, timing});
  ++state_->unreported;
  return {state_, state_->retired + state_->pending.size() - 1, serial};
}

void Timeline::abandon(const std::string& reason) {
  std::unique_lock lock(state_->mutex);
  state_->lose(reason);
  state_->changed.notify_all();
  for (;;) state_->raise_when_drained(lock, Clock::time_point::max());
}

uint64_t Timeline::wait(uint64_t serial, std::chrono::nanoseconds timeout) {
  State& state = *state_;
  const auto deadline = Clock::now() + std::min<std::chrono::nanoseconds>(timeout, kMaxWait);
  const auto reported = [&] { return state.succeeded >= serial || state.failed(); };

  std::unique_lock lock(state.mutex);
  if (timeout.count() > 0) state.changed.wait_until(lock, deadline, reported);
  if (state.failed() && state.succeeded < serial) state.raise_when_drained(lock, deadline);
  return state.succeeded;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
