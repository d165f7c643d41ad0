#include "metal/submission_resources.h"

#include <algorithm>
#include <bit>

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

constexpr size_t kMinBufferBytes = 16 << 10;  // Metal allocates in pages of this size
constexpr uint64_t kMaxIdleBytes = 64 << 20;

SubmissionResources::SubmissionResources(MemoryManager& manager, size_t constant_bytes)
    : constants(manager, std::bit_ceil(std::max(constant_bytes, kMinBufferBytes))) {}

std::unique_ptr<SubmissionResources> SubmissionResourcePool::take(size_t constant_bytes) {
  {
    const std::lock_guard lock(mutex_);
    for (size_t index = idle_.size(); index-- > 0;) {
      if (idle_[index]->constants->size < constant_bytes) continue;
      std::unique_ptr<SubmissionResources> resources = std::move(idle_[index]);
      idle_bytes_ -= resources->constants->size;
      idle_.erase(idle_.begin() + index);
      return resources;
    }
  }
  return std::make_unique<SubmissionResources>(manager_, constant_bytes);
}

void SubmissionResourcePool::recycle(std::unique_ptr<SubmissionResources> resources) {
  resources->prints.reset();
  if (resources->constants->size > kMaxIdleBytes) return;

  const std::lock_guard lock(mutex_);
  idle_bytes_ += resources->constants->size;
  idle_.push_back(std::move(resources));
  while (idle_bytes_ > kMaxIdleBytes) {
    idle_bytes_ -= idle_.front()->constants->size;
    idle_.erase(idle_.begin());
  }
}

void SubmissionResourcePool::clear() {
  const std::lock_guard lock(mutex_);
  idle_.clear();
  idle_bytes_ = 0;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
