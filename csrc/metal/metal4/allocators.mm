#include "metal/metal4/allocators.h"

#include <algorithm>

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// An allocator takes no more submissions once it has this many commands. Each submission counts as
// at least kLeastCommands, for its command buffer and its encoder.
constexpr size_t kSharedCommands = 4096, kLeastCommands = 64;
constexpr size_t kMaxIdleAllocators = 4;
constexpr uint64_t kMaxIdleAllocatorBytes = 16 << 20;

id<MTL4CommandAllocator> CommandAllocators::take(uint64_t serial, size_t commands) {
  const std::lock_guard lock(mutex_);
  if (busy_.empty() || busy_.back().commands >= kSharedCommands) {
    if (idle_.empty()) {
      idle_.push_back(
          require([device_ newCommandAllocator], Errc::OutOfMemory, "a command allocator"));
    }
    busy_.push_back({idle_.back()});
    idle_.pop_back();
  }
  Busy& newest = busy_.back();
  newest.last_serial = serial;
  newest.commands += std::max(commands, kLeastCommands);
  return newest.allocator;
}

void CommandAllocators::retire(uint64_t serial) {
  const std::lock_guard lock(mutex_);
  for (; !busy_.empty() && busy_.front().last_serial <= serial; busy_.pop_front()) {
    id<MTL4CommandAllocator> allocator = busy_.front().allocator;
    if (idle_.size() == kMaxIdleAllocators) continue;
    if (allocator.allocatedSize > kMaxIdleAllocatorBytes) continue;
    [allocator reset];
    idle_.push_back(allocator);
  }
}

void CommandAllocators::free_idle() {
  const std::lock_guard lock(mutex_);
  idle_.clear();
}

API_AVAILABLE_END
}  // namespace ferrule::metal
