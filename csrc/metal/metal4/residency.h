// On Metal 4 the GPU may touch only what is in a committed residency set.
#pragma once

#include <mutex>
#include <unordered_set>

#include "metal/memory_manager.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// A queue's one residency set. Thread-safe. The constructor throws Unavailable. Remove an
// allocation only once no committed work uses it.
class ResidencySet final : public Residency {
 public:
  explicit ResidencySet(id<MTLDevice> device);
  ~ResidencySet() override;

  static ResidencySet& of(const MemoryManager& manager) {
    return static_cast<ResidencySet&>(manager.residency());
  }
  id<MTLResidencySet> native() const { return set_; }

  void add(id allocation, bool borrowed) override;
  // The set still retains the allocation until its next commit. So the removal is committed at once
  // if the memory is borrowed, or if the `nbytes` of uncommitted removals reach kMaxRemovedBytes.
  void remove(id allocation, uint64_t nbytes) noexcept override;
  void commit_if_due() noexcept override;
  // Does nothing if the set has not changed. Call this before each commit to the queue.
  void commit() override;

 private:
  void commit_locked();

  std::mutex mutex_;  // an MTLResidencySet is not thread-safe
  id<MTLResidencySet> set_;
  std::unordered_set<const void*> borrowed_;
  // Since the set's last commit:
  bool has_added_ = false, has_removed_ = false, is_due_ = false;
  uint64_t removed_bytes_ = 0;
};

// Keeps a pipeline state, an indirect command buffer or a tensor alive and in the residency set.
template <class Object>
class Resident {
 public:
  Resident(MemoryManager& manager, Object object)
      : residency_(manager.residency()), object_(object) {
    residency_.add(object, false);
  }
  Resident(const Resident&) = delete;
  ~Resident() {
    @autoreleasepool {
      residency_.remove(object_, 0);
      residency_.commit_if_due();
      object_ = nil;
    }
  }

  Object get() const { return object_; }

 private:
  Residency& residency_;
  Object object_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
