#include "core/api/transfer.h"

#include <cstring>

#include "core/base/rows.h"

namespace ferrule {
namespace {

// Above this, a copy is slow enough to be worth letting other threads run.
constexpr size_t kQuickCopyBytes = 256 << 10;

template <class Copy>
void run_copy(bool is_quick, Waiter& waiter, Copy copy) {
  is_quick ? copy() : waiter.unlocked(copy);
}

// `count` runs of `nbytes` each, which lie `pitch` bytes apart in a view.
struct Rows {
  uint64_t count, nbytes, pitch;
};

// Calls `visit(offset)` for each position of `axes`, in C order.
template <class Visit>
void for_each_offset(std::span<const Axis> axes, uint64_t offset, Visit& visit) {
  if (axes.empty()) return visit(offset);
  for (uint64_t at = 0; at < axes[0].extent; ++at) {
    for_each_offset(axes.subspan(1), offset + at * axes[0].stride, visit);
  }
}

// The view's inner axes are blocks of rows, and its outer axes say where each block starts.
void transfer_strided(Backend& backend, const View& view, std::byte* host, bool to_device) {
  const Memory& memory = view.buffer->memory;
  const uint64_t element = info(*view.dtype).size;
  std::vector<std::byte> unshared;  // an early row could overwrite the source of a later row
  if (to_device && memory.host && host < memory.host + view.offset + view.nbytes &&
      memory.host + view.offset < host + view.element_bytes()) {
    unshared.assign(host, host + view.element_bytes());
    host = unshared.data();
  }
  std::span<const Axis> outer = view.strides->merged;
  Rows rows{1, element, element};
  if (outer.back().stride == 1) {
    rows.nbytes = rows.pitch = outer.back().extent * element;
    outer = outer.first(outer.size() - 1);
  }
  if (outer.back().stride * element >= rows.nbytes) {  // a backend's rows never overlap
    rows = {outer.back().extent, rows.nbytes, outer.back().stride * element};
    outer = outer.first(outer.size() - 1);
  }
  auto move_block = [&](uint64_t first) {
    const size_t offset = view.offset + first * element;
    if (!memory.host) {
      backend.transfer(memory, offset, host, rows.nbytes, to_device, rows.count, rows.pitch);
    } else if (to_device) {
      copy_rows(memory.host + offset, rows.pitch, host, rows.nbytes, rows.nbytes, rows.count);
    } else {
      copy_rows(host, rows.nbytes, memory.host + offset, rows.pitch, rows.nbytes, rows.count);
    }
    host += rows.count * rows.nbytes;
  };
  for_each_offset(outer, 0, move_block);
}

}  // namespace

void copy_or_clear(std::byte* to, const std::byte* from, size_t nbytes, Waiter& waiter) {
  run_copy(nbytes <= kQuickCopyBytes, waiter,
           [&] { from ? std::memmove(to, from, nbytes) : std::memset(to, 0, nbytes); });
}

void transfer(Backend& backend, const View& view, std::byte* host, bool to_device, Waiter& waiter) {
  const Memory& memory = view.buffer->memory;
  if (view.nbytes == 0) return;
  if (view.strides) {
    return run_copy(memory.host && view.element_bytes() <= kQuickCopyBytes, waiter,
                    [&] { transfer_strided(backend, view, host, to_device); });
  }
  if (!memory.host) {
    return waiter.unlocked(
        [&] { backend.transfer(memory, view.offset, host, view.nbytes, to_device); });
  }
  std::byte* const own = memory.host + view.offset;
  copy_or_clear(to_device ? own : host, to_device ? host : own, view.nbytes, waiter);
}

}  // namespace ferrule
