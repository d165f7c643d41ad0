#include "metal/frame.h"

#include <algorithm>
#include <bit>

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

constexpr size_t kSmallestBuffer = 16 << 10;  // Metal allocates in pages of this size
constexpr uint64_t kMaxIdleBytes = 64 << 20;

Frame::Frame(id<MTLDevice> device, Heap& heap, size_t constant_bytes)
    : constants(heap, std::bit_ceil(std::max(constant_bytes, kSmallestBuffer))),
      allocator(require([device newCommandAllocator], Errc::OutOfMemory, "a command allocator")) {}

std::unique_ptr<Frame> FramePool::take(size_t constant_bytes) {
  {
    const std::lock_guard lock(mutex_);
    for (auto it = idle_.end(); it != idle_.begin();) {
      if ((--it)->frame->constants->size < constant_bytes) continue;
      std::unique_ptr<Frame> frame = std::move(it->frame);
      idle_bytes_ -= it->nbytes;
      idle_.erase(it);
      return frame;
    }
  }
  return std::make_unique<Frame>(device_, heap_, constant_bytes);
}

void FramePool::recycle(std::unique_ptr<Frame> frame) {
  const uint64_t nbytes = frame->constants->size + frame->allocator.allocatedSize;
  [frame->allocator reset];
  if (nbytes > kMaxIdleBytes) return;

  const std::lock_guard lock(mutex_);
  idle_.push_back({std::move(frame), nbytes});
  for (idle_bytes_ += nbytes; idle_bytes_ > kMaxIdleBytes; idle_.erase(idle_.begin())) {
    idle_bytes_ -= idle_.front().nbytes;
  }
}

void FramePool::clear() {
  const std::lock_guard lock(mutex_);
  idle_.clear();
  idle_bytes_ = 0;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
