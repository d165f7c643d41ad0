// The buffers that one submission needs while it is in flight, and a pool that recycles them.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/base/abi.h"
#include "metal/memory_manager.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

// Each submission has whole buffers to itself, since Metal leaves it undefined for the host to
// write a buffer while the GPU writes any part of that buffer. The constructor throws OutOfMemory.
struct SubmissionResources {
  SubmissionResources(MemoryManager& manager, size_t constant_bytes);

  const Fault& fault() const { return *reinterpret_cast<const Fault*>(constants->host); }

  const InternalBuffer constants;  // the fault record, and then the arguments
  // Receives a copy of the device's PrintLog, if the submission prints. It is never pooled.
  std::optional<InternalBuffer> prints;
};

// Thread-safe. `take` allocates when nothing idle is large enough, so it never waits for the GPU.
class SubmissionResourcePool {
 public:
  explicit SubmissionResourcePool(MemoryManager& manager) : manager_(manager) {}

  std::unique_ptr<SubmissionResources> take(size_t constant_bytes);
  // The GPU must have finished the submission.
  void recycle(std::unique_ptr<SubmissionResources> resources);
  // Frees all idle resources.
  void clear();

 private:
  MemoryManager& manager_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<SubmissionResources>> idle_;  // the most recently used last
  uint64_t idle_bytes_ = 0;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
