#include "core/record/kept_recording.h"

#include <cstring>

#include "core/record/arena.h"

namespace ferrule {
namespace {

// Bytes of one buffer that hold constants, with their alignment and padding.
struct Stretch {
  const Buffer* buffer;
  size_t begin, end;
  size_t new_begin = 0;

  std::pair<const Buffer*, size_t> start() const { return {buffer, begin}; }
};

// Sorted and disjoint, since many commands may use one constant.
std::vector<Stretch> stretches_of(const Batch& batch) {
  std::vector<Stretch> all, joined;
  for (const Range& range : batch.ranges) {
    if (!range.buffer->constants) continue;
    all.push_back({range.buffer.get(), range.offset & ~(kConstantAlignment - 1),
                   padded_constant(range.offset + range.nbytes)});
  }
  std::ranges::sort(all, {}, &Stretch::start);
  for (const Stretch& next : all) {
    if (joined.empty() || joined.back().buffer != next.buffer || joined.back().end <= next.begin) {
      joined.push_back(next);
    } else {
      joined.back().end = std::max(joined.back().end, next.end);
    }
  }
  return joined;
}

size_t aligned_size(const Stretch& stretch) {
  return (stretch.end - stretch.begin + kConstantAlignment - 1) & ~(kConstantAlignment - 1);
}

void pack_constants(Recording& recording, Pool& pool) {
  std::vector<Stretch> moving = stretches_of(recording);
  // Constants stay in a buffer if they fill at least half of it. So a tape that executes another
  // tape shares that tape's packed constants.
  std::map<const Buffer*, size_t> used;
  for (const Stretch& stretch : moving) used[stretch.buffer] += aligned_size(stretch);
  std::erase_if(moving, [&](const Stretch& s) { return 2 * used[s.buffer] >= s.buffer->nbytes; });
  if (moving.empty()) return;

  size_t nbytes = 0;
  for (Stretch& stretch : moving) {
    stretch.new_begin = std::exchange(nbytes, nbytes + aligned_size(stretch));
  }
  const BufferRef packed = pool.allocate(nbytes, Placement::HostVisible);
  for (const auto& [buffer, begin, end, new_begin] : moving) {
    std::memcpy(packed->memory.host + new_begin, buffer->memory.host + begin, end - begin);
  }
  for (Range& range : recording.ranges) {
    const auto after = std::ranges::upper_bound(moving, std::pair(range.buffer.get(), range.offset),
                                                {}, &Stretch::start);
    if (after == moving.begin() || after[-1].buffer != range.buffer.get()) continue;
    range.offset += after[-1].new_begin - after[-1].begin;
    range.buffer = packed;
  }
  for (const Command& command : recording.commands) {
    if (command.pipeline) recording.refresh_addresses(command);
  }
}

template <class List>
void shrink(List& list, size_t needed) {
  if (list.capacity() > 2 * needed + 16) list.shrink_to_fit();
}

}  // namespace

void fit_for_keeping(Recording& recording, Pool& pool) {
  pack_constants(recording, pool);
  shrink(recording.commands, recording.commands.size());
  shrink(recording.order, recording.commands.size());
  shrink(recording.words, recording.words.size());
  shrink(recording.bindings, recording.bindings.size());
  shrink(recording.ranges, recording.ranges.size());
  shrink(recording.annotations, recording.annotations.size());
}

}  // namespace ferrule
