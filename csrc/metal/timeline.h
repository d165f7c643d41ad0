// Commits to the queue, and learns how each commit ended.
//
// A shared event says that work is over but not whether it went well. Commit feedback says that,
// and may come before or after the event. A serial has ended once both have spoken.
#pragma once

#include <chrono>
#include <memory>

#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

class Timeline {
 public:
  Timeline(id<MTLDevice> device, id<MTL4CommandQueue> queue);

  // Throws DeviceLost, and commits nothing, after a fault.
  void commit(id<MTL4CommandBuffer> command_buffer, uint64_t serial);
  // As Backend::wait. Whoever hears of a fault frees what the queue was using, so the news is held
  // back until the commits behind the failed one have reported too, or have had time to.
  uint64_t wait(uint64_t serial, std::chrono::nanoseconds timeout);

 private:
  struct FeedbackState;

  id<MTL4CommandQueue> queue_;
  const std::shared_ptr<FeedbackState>
      state_;  // shared with handlers, which may outlive this object
};

API_AVAILABLE_END
}  // namespace ferrule::metal
