// How much more of the host's memory this process may take. All devices draw on it.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <mutex>

#include "core/seam/memory.h"

namespace ferrule {

// Thread-safe. Beyond a container's limit the system grants memory, and kills the process that
// touches it. So this refuses first, and counts what was granted and is not yet touched as used.
class HostMemory {
 public:
  // Measuring reads files, so callers let their memory grow by this much between two measurements.
  static constexpr size_t kStep = 4 << 20;

  static HostMemory& of_process();

  // What `allocate` gives, which is `nbytes` long. An OutOfMemory names the limit that caused it.
  Memory take(size_t nbytes, const std::function<Memory()>& allocate);
  // The same for a GPU's own memory, which takes none of the container's but does take address
  // space. It needs no `give_back`.
  static Memory take_address_space(size_t nbytes, const std::function<Memory()>& allocate);
  // Call it before the memory is released.
  void give_back(const Memory& memory) noexcept;
  // The bytes left under RLIMIT_AS.
  static uint64_t address_space_room();
  // The bytes left under the container's limit and RLIMIT_AS. The result may be too low if it is
  // above `enough`, or if much was touched a moment ago.
  uint64_t room(uint64_t enough) noexcept;

 private:
  struct Block {
    size_t size, untouched;
  };

  void claim(size_t nbytes);
  uint64_t container_room(uint64_t enough, bool may_count) noexcept;
  void count_untouched() noexcept;

  std::mutex mutex_;
  uint64_t taken_ = 0;
  uint64_t unmeasured_ = 0;                // taken since the last measurement
  std::map<std::byte*, Block> untouched_;  // large blocks that may have pages not yet touched
  uint64_t untouched_bytes_ = 0;           // at most so many, with the blocks being allocated
  std::chrono::steady_clock::time_point next_count_;  // before which `room` does not count them
};

}  // namespace ferrule
