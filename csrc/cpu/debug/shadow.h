// Shadow memory: which threads of a dispatch have touched each address, and when.
//
// Only a barrier orders two threads, and only within their workgroup. So time is counted in epochs,
// the stretches between a workgroup's barriers. Two accesses by different threads are concurrent if
// they share an epoch or come from different workgroups. Neither test depends on the order in which
// the threads happened to run. Workgroups must run one after another, in ascending order.
#pragma once

#include <array>
#include <memory>
#include <unordered_map>

#include "core/seam/debug_info.h"

namespace ferrule::cpu::debug {

struct Access {
  uint64_t thread = 0;   // its workgroup's number * the threads in a workgroup + its own number
  uint64_t element = 0;  // in C order, in the array that the site names
  uint32_t site = 0;     // 0 if there has been no such access
  uint32_t epoch = 0;
};

class Shadow {
  struct Page;

 public:
  // How one array's memory is divided into cells, each of which has one history.
  struct Cells {
    uint32_t shift = 0;      // a cell has 2^shift bytes; arrays that overlap must agree on it
    bool per_group = false;  // the memory is shared, so each workgroup starts with no history
    uint64_t last_key = 0;   // these two remember the page that was used last
    Page* last_page = nullptr;
  };

  struct Verdict {
    const Access* races_with = nullptr;  // valid until the next call
    bool was_written = false;            // by a plain write, before this access
  };

  void start_group(uint64_t first_thread) { group_start_ = first_thread; }
  void end_epoch() { ++epoch_; }

  // Checks an access to the cell at `address` against the earlier ones, and records it. The epoch
  // is filled in here. Throws std::bad_alloc if there is no memory for the record.
  Verdict touch(Cells& cells, uint64_t address, DebugSite::Kind kind, Access access);

  uint64_t bytes() const { return bytes_; }
  // Frees everything. No `Cells` may be used afterwards.
  void clear() { pages_.clear(); }

 private:
  // Small, so that scattered accesses waste little.
  static constexpr uint64_t kPageCells = 16;

  // A cell's history is the last write, two reads and two atomics. Two are enough: if any reader
  // is concurrent with a later writer, one of two different readers is. A page allocates a column
  // for each of the five only when it needs one.
  enum Slot { kWrite, kRead, kOtherRead, kAtomic, kOtherAtomic, kSlots };
  using Column = std::array<Access, kPageCells>;
  struct Page {
    std::unique_ptr<Column> columns[kSlots];
  };

  Page& page_of(Cells& cells, uint64_t cell);
  Access& slot_of(Page& page, int slot, uint64_t cell);
  void count(uint64_t nbytes);

  std::unordered_map<uint64_t, Page> pages_;
  uint64_t group_start_ = 0;  // the running workgroup's first Access::thread
  uint32_t epoch_ = 0;
  uint64_t bytes_ = 0, measured_at_ = 0;
};

}  // namespace ferrule::cpu::debug
