// The memory in which Metal 4 holds encoded commands.
#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Even an empty allocator is reported to take 0.6 MiB. So submissions that are in flight together
// share one, which is reset when the last of them has ended. Thread-safe.
class CommandAllocators {
 public:
  explicit CommandAllocators(id<MTLDevice> device) : device_(device) {}

  // For a submission of about this many commands. Throws OutOfMemory.
  id<MTL4CommandAllocator> take(uint64_t serial, size_t commands);
  // Says that all serials up to this one have ended.
  void retire(uint64_t serial);
  void free_idle();

 private:
  struct Busy {
    id<MTL4CommandAllocator> allocator;
    uint64_t last_serial = 0;
    size_t commands = 0;
  };

  id<MTLDevice> device_;
  std::mutex mutex_;
  std::deque<Busy> busy_;  // oldest first
  std::vector<id<MTL4CommandAllocator>> idle_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
