// Tracks which command buffers have ended, whether they failed, and when they ran.
//
// A submission is one or more command buffers, each of which reports through a handler. Reports may
// come in any order. A serial has ended once its command buffers, and all before them, have
// reported success. An event could not tell that: it is also signalled for work that failed, or
// perhaps never.
#pragma once

#include <chrono>
#include <memory>

#include "core/seam/batch.h"
#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

// The causes of failure that both paths tell apart, each under error codes of its own.
enum class Cause : uint8_t { Timeout, PageFault, OutOfMemory, Denied, Unknown };

// Thread-safe. The first failed command buffer loses the device for good.
class Timeline {
  struct State;

 public:
  // What the handler of one command buffer holds. It may outlive the Timeline.
  struct Receipt {
    // Runs on Metal's own thread, so it neither blocks for long nor throws. `error` is nil on
    // success. The times are the host's, in seconds.
    void deliver(NSError* error, Cause cause, double began, double ended) const noexcept;

    std::shared_ptr<State> state;
    uint64_t number;  // counts command buffers
    uint64_t serial;
  };

  Timeline();

  // Call this just before each commit. `is_last` says that the command buffer ends its submission.
  // Unless `timing` is null, it is extended over the command buffer's run. Once any command buffer
  // has failed, this throws DeviceLost.
  Receipt expect(uint64_t serial, bool is_last, Interval* timing);
  // Loses the device, for a submission that has started and cannot go on. Throws DeviceLost.
  [[noreturn]] void abandon(const std::string& reason);

  // As Backend::wait. A caller that sees DeviceLost may destroy the device, and free memory that
  // command buffers behind the failed one are still using. So every throw of DeviceLost is delayed
  // until all of those have reported, or until none has reported for kDrainTime.
  uint64_t wait(uint64_t serial, std::chrono::nanoseconds timeout);

 private:
  const std::shared_ptr<State> state_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
