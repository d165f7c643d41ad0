// What one submission holds while it is in flight, and the pool that recycles it.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/seam/batch.h"
#include "metal/memory_manager.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Frames share no buffer, since the host may not write one while the GPU writes any part of it.
struct SubmissionResources {
  SubmissionResources(id<MTLDevice> device, MemoryManager& manager, size_t constant_bytes);

  // The submission's fault record opens its constants, and its timestamps, if any, come next.
  static constexpr size_t kTimestampsOffset = 32;
  const Fault& fault() const { return *reinterpret_cast<const Fault*>(constants->host); }
  const uint64_t* timestamps() const {
    return reinterpret_cast<const uint64_t*>(constants->host + kTimestampsOffset);
  }

  const InternalBuffer constants;
  const Submission* timed = nullptr;  // the submission, if it wants timings
  id<MTL4CommandAllocator> allocator;
};

// Thread-safe. It grows with the work in flight, so taking a frame never waits for the GPU.
class SubmissionResourcePool {
 public:
  SubmissionResourcePool(id<MTLDevice> device, MemoryManager& manager)
      : device_(device), manager_(manager) {}

  std::unique_ptr<SubmissionResources> take(size_t constant_bytes);
  // The GPU has finished with `frame`.
  void recycle(std::unique_ptr<SubmissionResources> resources);
  // Frees the idle frames.
  void clear();

 private:
  struct Idle {
    std::unique_ptr<SubmissionResources> resources;
    uint64_t nbytes;
  };

  id<MTLDevice> device_;
  MemoryManager& manager_;
  std::mutex mutex_;
  std::vector<Idle> idle_;  // the most recently used last
  uint64_t idle_bytes_ = 0;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
