// Commits command buffers to the queue, and tracks which have ended and whether they failed.
//
// Metal 4 has two signals of completion. The queue's shared event says that work is over, but not
// whether it succeeded. The commit's feedback handler gets the error, if any, and may run before or
// after the event is signalled. A serial has ended once both have arrived.
#pragma once

#include <chrono>
#include <memory>

#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Thread-safe, except that calls to `commit` must not overlap. The first failed commit loses the
// device for good.
class Timeline {
 public:
  Timeline(id<MTLDevice> device, id<MTL4CommandQueue> queue);

  // Once any commit has failed, this throws DeviceLost and commits nothing.
  void commit(id<MTL4CommandBuffer> command_buffer, uint64_t serial);
  // As Backend::wait. A caller that sees DeviceLost may destroy the device, and free memory that
  // commits behind the failed one are still using. So, here and in `commit`, the throw is delayed
  // until every commit has delivered its feedback, or until kDrainTime after the failure.
  uint64_t wait(uint64_t serial, std::chrono::nanoseconds timeout);

 private:
  struct FeedbackState;

  id<MTL4CommandQueue> queue_;
  // Shared with the feedback handlers, which may outlive this object.
  const std::shared_ptr<FeedbackState> state_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
