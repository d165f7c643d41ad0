#include "core/pool/host_memory.h"

#include <sys/resource.h>

#include <algorithm>

#include "core/base/cgroup.h"
#include "core/base/error.h"
#include "core/base/small_file.h"

namespace ferrule {
namespace {

constexpr size_t kSmallestTracked = 64 << 10;
// What an allocator may ask of the system beyond the bytes that were asked of it.
constexpr uint64_t kAllocatorSlack = 64 << 20;

// a - b, or 0 if b is larger.
uint64_t less(uint64_t a, uint64_t b) { return a - std::min(a, b); }

uint64_t address_space_limit() {
  rlimit limit;
  const bool is_set = getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  return is_set ? limit.rlim_cur : UINT64_MAX;
}

// Counting untouched pages reads an entry for each, so `room` may spend only one part in
// this many of the elapsed time on counting.
constexpr int kCountingShare = 20;

// The bytes in the block's whole pages that have never been written. This reads /proc/self/pagemap,
// because `mincore` also reports a page that was only read, which maps the shared zero page.
size_t untouched_in(int pagemap, const std::byte* start, size_t size) {
  constexpr uint64_t kExclusiveOrSwapped = uint64_t{1} << 56 | uint64_t{1} << 62;
  const size_t page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<uintptr_t>(start);
  uint64_t entries[1024];
  size_t untouched = 0;
  for (size_t next = (address + page - 1) / page, end = (address + size) / page; next < end;) {
    const size_t count = std::min(end - next, std::size(entries)), nbytes = count * sizeof *entries;
    if (pread(pagemap, entries, nbytes, next * sizeof *entries) != ssize_t(nbytes)) break;
    for (size_t n = 0; n < count; ++n) untouched += entries[n] & kExclusiveOrSwapped ? 0 : page;
    next += count;
  }
  return untouched;
}

}  // namespace

// Never destroyed: our threads may outlive the program's statics.
HostMemory& HostMemory::of_process() {
  static HostMemory& instance = *new HostMemory;
  return instance;
}

uint64_t HostMemory::address_space_room() {
  const uint64_t limit = address_space_limit();
  if (limit == UINT64_MAX) return limit;
  return less(limit, SmallFile("/proc/self/statm").number().value_or(0) * sysconf(_SC_PAGESIZE));
}

Memory HostMemory::take_address_space(size_t nbytes, const std::function<Memory()>& allocate) {
  try {
    return allocate();
  } catch (const Error& error) {
    const uint64_t room = address_space_room();
    if (error.code() != Errc::OutOfMemory || less(room, kAllocatorSlack) >= nbytes) throw;
    fail(Errc::OutOfMemory, error.what(), ", or raise the process's limit on address space ",
         "(RLIMIT_AS, ulimit -v): ", room, " of its ", address_space_limit(), " bytes are left");
  }
}

void HostMemory::claim(size_t nbytes) {
  std::lock_guard lock(mutex_);
  if (unmeasured_ + nbytes >= kStep) {
    const uint64_t room = less(container_room(nbytes + kStep, true), kStep);
    if (room < nbytes) {
      fail(Errc::OutOfMemory, "cannot allocate ", nbytes, " bytes: ", room,
           " are left under the container's memory limit (cgroup) of ",
           Cgroups::own().memory_limit(), "; free other tensors, or raise the limit");
    }
    unmeasured_ = 0;
  } else {
    unmeasured_ += nbytes;
  }
  taken_ += nbytes;
  untouched_bytes_ += nbytes;
}

Memory HostMemory::take(size_t nbytes, const std::function<Memory()>& allocate) {
  claim(nbytes);
  try {
    // The map node is allocated first, so that nothing can throw once `allocate` has succeeded.
    std::map<std::byte*, Block> spare;
    if (nbytes >= kSmallestTracked) spare[nullptr] = {nbytes, nbytes};
    const Memory memory = take_address_space(nbytes, allocate);
    std::lock_guard lock(mutex_);
    if (auto entry = spare.extract(nullptr)) {
      entry.key() = memory.host;
      untouched_.insert(std::move(entry));
    } else {
      untouched_bytes_ -= nbytes;
    }
    return memory;
  } catch (...) {
    std::lock_guard lock(mutex_);
    taken_ -= nbytes;
    untouched_bytes_ -= nbytes;
    throw;
  }
}

void HostMemory::give_back(const Memory& memory) noexcept {
  std::lock_guard lock(mutex_);
  taken_ -= memory.size;
  if (const auto entry = untouched_.extract(memory.host)) {
    untouched_bytes_ -= entry.mapped().untouched;
  }
}

uint64_t HostMemory::room(uint64_t enough) noexcept {
  std::lock_guard lock(mutex_);
  const bool may_count = std::chrono::steady_clock::now() >= next_count_;
  return std::min(container_room(enough, may_count), address_space_room());
}

uint64_t HostMemory::container_room(uint64_t enough, bool may_count) noexcept {
  const Cgroups& cgroups = Cgroups::own();
  const uint64_t limit = cgroups.memory_limit();
  if (limit == UINT64_MAX) return limit;
  uint64_t room = less(cgroups.memory_room(enough + untouched_bytes_), untouched_bytes_);
  if (room < enough && may_count) {
    // Count first and read the cgroup's usage second. A page that is touched in between is then
    // counted twice, and not missed.
    count_untouched();
    room = less(cgroups.memory_room(enough + untouched_bytes_), untouched_bytes_);
  }
  return std::min(room, less(limit, taken_));
}

void HostMemory::count_untouched() noexcept {
  const auto began = std::chrono::steady_clock::now();
  const int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  for (auto at = untouched_.begin(); at != untouched_.end();) {
    Block& block = at->second;
    untouched_bytes_ -= block.untouched;
    block.untouched = untouched_in(pagemap, at->first, block.size);
    untouched_bytes_ += block.untouched;
    at = block.untouched ? std::next(at) : untouched_.erase(at);
  }
  if (pagemap >= 0) close(pagemap);
  next_count_ = began + kCountingShare * (std::chrono::steady_clock::now() - began);
}

}  // namespace ferrule
