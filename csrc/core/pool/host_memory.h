// How much more of the host's memory this process may take. All devices draw on it.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <mutex>

#include "core/seam/memory.h"

namespace ferrule {

// Thread-safe. Linux overcommits: it grants memory beyond a container's limit, and kills the
// process that touches it. So this class refuses such an allocation beforehand. It counts granted
// pages as used even while they are untouched, which the cgroup does not.
class HostMemory {
 public:
  // Measuring reads files, so callers let their memory grow by this much between two measurements.
  static constexpr size_t kStep = 4 << 20;

  static HostMemory& of_process();

  // Checks that `nbytes` fit, and returns `allocate()`, which must give that many bytes. An
  // OutOfMemory names the limit that caused it.
  Memory take(size_t nbytes, const std::function<Memory()>& allocate);
  // Like `take`, for a GPU's own memory, which counts towards RLIMIT_AS and not towards the
  // container's limit. It needs no `give_back`.
  static Memory take_address_space(size_t nbytes, const std::function<Memory()>& allocate);
  // Undoes `take`. Call this before the memory is released.
  void give_back(const Memory& memory) noexcept;
  // The bytes left under RLIMIT_AS.
  static uint64_t address_space_room();
  // An estimate of the bytes left under the container's limit and RLIMIT_AS. It is too low by any
  // pages touched since the last count of untouched pages, which are charged twice. Counting is
  // slow, so it is done only if the estimate is below `enough`, and at a limited rate. The estimate
  // is too high by the untouched pages of blocks under 64 KiB, and of any block for which a count
  // could not read /proc/self/pagemap.
  uint64_t room(uint64_t enough) noexcept;

 private:
  struct Block {
    size_t size, untouched;
  };

  // Counts `nbytes` as taken and untouched, or throws OutOfMemory.
  void claim(size_t nbytes);
  // These two need `mutex_` held. `may_count` allows a call of the slow `count_untouched`.
  uint64_t container_room(uint64_t enough, bool may_count) noexcept;
  void count_untouched() noexcept;

  std::mutex mutex_;
  uint64_t taken_ = 0;
  uint64_t unmeasured_ = 0;                // taken since the last measurement
  std::map<std::byte*, Block> untouched_;  // large blocks that may have pages not yet touched
  uint64_t untouched_bytes_ = 0;           // an upper bound, including allocations under way
  // `room` does not call `count_untouched` before this time.
  std::chrono::steady_clock::time_point next_count_;
};

}  // namespace ferrule
