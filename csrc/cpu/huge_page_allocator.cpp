#include "cpu/huge_page_allocator.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace ferrule::cpu {
namespace {

constexpr size_t kHugePage = 2 << 20, kRegionBytes = 16 * kHugePage;

// Aligns to a huge page by mapping one huge page too many, and unmapping the excess at both ends.
std::byte* map_aligned(size_t size) {
  void* const area =
      mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (area == MAP_FAILED) return nullptr;
  const size_t skipped = -reinterpret_cast<uintptr_t>(area) % kHugePage;
  std::byte* const start = static_cast<std::byte*>(area) + skipped;
  HugePageAllocator::unmap(area, skipped);
  HugePageAllocator::unmap(start + size, kHugePage - skipped);
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);
#endif
  return start;
}

}  // namespace

std::byte* HugePageAllocator::map(size_t nbytes) {
  const size_t page = sysconf(_SC_PAGESIZE), size = (nbytes + page - 1) / page * page;
  if (size >= kHugePage) return map_aligned(size);
  std::lock_guard lock(mutex_);
  if (size > spare_.size()) {
    std::byte* const fresh = map_aligned(kRegionBytes);
    if (!fresh) return nullptr;
    unmap(spare_.data(), spare_.size());
    spare_ = {fresh, kRegionBytes};
  }
  std::byte* const start = spare_.data();
  spare_ = spare_.subspan(size);
  return start;
}

void HugePageAllocator::unmap(void* start, size_t nbytes) {
  if (nbytes) munmap(start, nbytes);
}

}  // namespace ferrule::cpu
