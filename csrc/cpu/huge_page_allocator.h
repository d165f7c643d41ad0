// Zeroed memory that the system can back with transparent huge pages. Buffers smaller than a huge
// page are cut from a shared region, so that they benefit too: most of a small model's weight
// tensors are that small.
#pragma once

#include <cstddef>
#include <mutex>
#include <span>

namespace ferrule::cpu {

// Thread-safe. The caller frees each buffer with `unmap`, and may do so after the allocator is
// destroyed.
class HugePageAllocator {
 public:
  // Anything smaller is better served by malloc.
  static constexpr size_t kMinBytes = 256 << 10;

  ~HugePageAllocator() { unmap(spare_.data(), spare_.size()); }

  // Returns null if mmap fails.
  std::byte* map(size_t nbytes);
  static void unmap(void* start, size_t nbytes);

 private:
  std::mutex mutex_;
  std::span<std::byte> spare_;  // the unused end of the current region
};

}  // namespace ferrule::cpu
