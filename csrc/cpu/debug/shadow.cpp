#include "cpu/debug/shadow.h"

#include "core/base/cgroup.h"
#include "core/base/small_file.h"

namespace ferrule::cpu::debug {
namespace {

constexpr uint64_t kMeasureEvery = 16 << 20;  // bytes of growth
constexpr uint64_t kMinRoom = 4 * kMeasureEvery;
constexpr uint64_t kNodeOverhead = 32;  // of an entry in a std::unordered_map, roughly

// The bytes that the process may still touch, when the shadow holds `held`.
uint64_t room_for_shadow(uint64_t held) {
  uint64_t room = SmallFile("/proc/meminfo").value_of("MemAvailable", ":") << 10;
  if (room == 0) {  // this is not Linux, so allow half of the machine's memory
    const uint64_t half = uint64_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / 2;
    room = half - std::min(half, held);
  }
  return std::min(room, Cgroups::own().memory_room(kMinRoom));
}

}  // namespace

// Linux overcommits: it would grant the memory, and kill the process that touches it.
void Shadow::count(uint64_t nbytes) {
  bytes_ += nbytes;
  if (bytes_ - measured_at_ < kMeasureEvery) return;
  measured_at_ = bytes_;
  if (room_for_shadow(bytes_) < kMinRoom) throw std::bad_alloc();
}

inline Shadow::Page& Shadow::page_of(Cells& cells, uint64_t cell) {
  const uint64_t key = cell / kPageCells | uint64_t(cells.shift) << 62;
  if (!cells.last_page || key != cells.last_key) {
    const auto [entry, is_new] = pages_.try_emplace(key);
    if (is_new) count(sizeof(Page) + kNodeOverhead);
    cells.last_key = key;
    cells.last_page = &entry->second;
  }
  return *cells.last_page;
}

inline Access& Shadow::slot_of(Page& page, int slot, uint64_t cell) {
  if (!page.columns[slot]) {
    count(sizeof(Column));
    page.columns[slot] = std::make_unique<Column>();
  }
  return (*page.columns[slot])[cell % kPageCells];
}

Shadow::Verdict Shadow::touch(Cells& cells, uint64_t address, DebugSite::Kind kind, Access access) {
  access.epoch = epoch_;
  const uint64_t cell = address >> cells.shift;
  Page& page = page_of(cells, cell);

  const auto earlier = [&](int slot) -> const Access* {
    if (!page.columns[slot]) return nullptr;
    const Access& found = (*page.columns[slot])[cell % kPageCells];
    return !found.site || (cells.per_group && found.thread < group_start_) ? nullptr : &found;
  };
  const auto concurrent = [&](int slot) -> const Access* {
    const Access* found = earlier(slot);
    if (!found || found->thread == access.thread) return nullptr;
    return found->thread < group_start_ || found->epoch == epoch_ ? found : nullptr;
  };

  const bool was_written = earlier(kWrite);
  const int own = kind == DebugSite::Kind::Write  ? kWrite
                  : kind == DebugSite::Kind::Read ? kRead
                                                  : kAtomic;
  for (int slot = 0; slot < kSlots; ++slot) {
    const bool commutes = own != kWrite && (slot == own || slot == own + 1);
    if (const Access* other = commutes ? nullptr : concurrent(slot)) return {other, was_written};
  }

  // An access takes the place of one that is ordered before it: whatever races with the old one
  // races with the new one too. One from an earlier workgroup races with all that could follow.
  if (const Access* first = concurrent(own); !first) {
    slot_of(page, own, cell) = access;
  } else if (first->thread >= group_start_ && !concurrent(own + 1)) {
    slot_of(page, own + 1, cell) = access;
  }
  return {nullptr, was_written};
}

}  // namespace ferrule::cpu::debug
