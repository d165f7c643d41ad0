// Zeroed memory that the system can back with huge pages. Buffers smaller than one are cut from a
// common stretch of addresses, since most of a small model's weights are that small.
#pragma once

#include <cstddef>
#include <mutex>
#include <span>

namespace ferrule::cpu {

// Thread-safe. What it gave stays valid after it is destroyed.
class HugePageAllocator {
 public:
  // Anything smaller is better served by malloc.
  static constexpr size_t kMinBytes = 256 << 10;

  ~HugePageAllocator() { unmap(spare_.data(), spare_.size()); }

  // Null if the system refuses.
  std::byte* map(size_t nbytes);
  static void unmap(void* start, size_t nbytes);

 private:
  std::mutex mutex_;
  std::span<std::byte> spare_;
};

}  // namespace ferrule::cpu
