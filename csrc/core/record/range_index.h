// Finds a span among a batch's ranges, so that a batch holds one reference for each distinct span
// and a dispatch touches no reference count.
#pragma once

#include <algorithm>
#include <bit>

#include "core/record/marshal.h"
#include "core/seam/batch.h"

namespace ferrule {

// A hash table, with linear probing, of indices into `ranges`. Ranges of constants are left out,
// since a dispatch normally writes a new constant.
class RangeIndex {
 public:
  static constexpr uint32_t kNone = UINT32_MAX;

  uint32_t find(const std::vector<Range>& ranges, const Use& use) const {
    return slots_.empty() ? kNone : slots_[probe(ranges, use)];
  }

  void add_last(const std::vector<Range>& ranges) {
    size_t first = ranges.size() - 1;
    if (ranges[first].buffer->constants) return;
    if (2 * ranges.size() > slots_.size()) {
      slots_.assign(std::bit_ceil(std::max<size_t>(4 * ranges.size(), 32)), kNone);
      first = 0;
    }
    for (size_t id = first; id < ranges.size(); ++id) {
      if (!ranges[id].buffer->constants) slot_of(ranges, id) = uint32_t(id);
    }
  }

  // This needs no tombstone: the last range was inserted last, so no other range's probe sequence
  // passes through its slot.
  void remove_last(const std::vector<Range>& ranges) {
    if (!slots_.empty()) slot_of(ranges, ranges.size() - 1) = kNone;
  }

 private:
  uint32_t& slot_of(const std::vector<Range>& ranges, size_t id) {
    return slots_[probe(ranges, Use::of(ranges[id], false))];
  }

  static bool has_same_gaps(const Range& range, const Use& use) {
    if (!range.footprint || !use.footprint) return !range.footprint && !use.footprint;
    return *range.footprint == **use.footprint;
  }

  size_t probe(const std::vector<Range>& ranges, const Use& use) const {
    const Buffer* buffer = use.buffer->get();
    const uint64_t key = reinterpret_cast<uintptr_t>(buffer) ^ use.offset << 16 ^ use.nbytes << 3;
    const size_t mask = slots_.size() - 1;
    for (size_t at = key * 0x9E3779B97F4A7C15 >> std::countl_zero(mask);; at = (at + 1) & mask) {
      if (slots_[at] == kNone) return at;
      const Range& range = ranges[slots_[at]];
      if (range.buffer.get() == buffer && range.offset == use.offset &&
          range.nbytes == use.nbytes && has_same_gaps(range, use)) {
        return at;
      }
    }
  }

  std::vector<uint32_t> slots_;
};

}  // namespace ferrule
