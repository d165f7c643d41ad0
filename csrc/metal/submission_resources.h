// The Metal objects that one submission needs while it is in flight, and a pool that recycles them.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/seam/batch.h"
#include "metal/memory_manager.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// A command allocator and a buffer of constants. Each submission has a whole buffer to itself,
// since Metal leaves it undefined for the host to write a buffer while the GPU writes any part of
// that buffer. The constructor throws OutOfMemory.
struct SubmissionResources {
  SubmissionResources(id<MTLDevice> device, MemoryManager& manager, size_t constant_bytes);

  // The layout of `constants`: the fault record, then any timestamps, then the arguments.
  static constexpr size_t kTimestampsOffset = 64;
  const Fault& fault() const { return *reinterpret_cast<const Fault*>(constants->host); }
  const uint64_t* timestamps() const {
    return reinterpret_cast<const uint64_t*>(constants->host + kTimestampsOffset);
  }

  const InternalBuffer constants;
  const Submission* timed = nullptr;  // the submission if it is profiled, and otherwise null
  // Receives a copy of the device's PrintLog, if the submission prints. It is never pooled.
  std::optional<InternalBuffer> prints;
  id<MTL4CommandAllocator> allocator;
};

// Thread-safe. `take` allocates when nothing idle is large enough, so it never waits for the GPU.
class SubmissionResourcePool {
 public:
  SubmissionResourcePool(id<MTLDevice> device, MemoryManager& manager)
      : device_(device), manager_(manager) {}

  std::unique_ptr<SubmissionResources> take(size_t constant_bytes);
  // Resets the command allocator, so the GPU must have finished the submission.
  void recycle(std::unique_ptr<SubmissionResources> resources);
  // Frees all idle resources.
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
