#include "metal/metal4/residency.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

constexpr uint64_t kMaxRemovedBytes = 16 << 20;

ResidencySet::ResidencySet(id<MTLDevice> device) {
  NSError* error = nil;
  set_ = [device newResidencySetWithDescriptor:[MTLResidencySetDescriptor new] error:&error];
  require(set_, Errc::Unavailable, "a residency set", error);
}

ResidencySet::~ResidencySet() {
  commit();
  [set_ endResidency];
}

void ResidencySet::add(id allocation, bool borrowed) {
  const std::lock_guard lock(mutex_);
  if (borrowed) borrowed_.insert((__bridge const void*)allocation);
  [set_ addAllocation:allocation];
  has_added_ = true;
}

void ResidencySet::remove(id allocation, uint64_t nbytes) noexcept {
  const std::lock_guard lock(mutex_);
  [set_ removeAllocation:allocation];
  has_removed_ = true;
  removed_bytes_ += nbytes;
  // Borrowed memory must leave the set at once: its owner may unmap it as soon as it is released.
  const bool is_borrowed = borrowed_.erase((__bridge const void*)allocation);
  is_due_ |= is_borrowed || removed_bytes_ >= kMaxRemovedBytes;
}

void ResidencySet::commit_if_due() noexcept {
  const std::lock_guard lock(mutex_);
  if (is_due_) commit_locked();
}

void ResidencySet::commit() {
  const std::lock_guard lock(mutex_);
  if (has_added_ || has_removed_) commit_locked();
}

void ResidencySet::commit_locked() {
  [set_ commit];
  // Without the request, macOS may unwire an idle GPU's memory, and the next submission stalls.
  if (has_added_) [set_ requestResidency];
  has_added_ = has_removed_ = is_due_ = false;
  removed_bytes_ = 0;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
