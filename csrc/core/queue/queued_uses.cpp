#include "core/queue/queued_uses.h"

#include <utility>

namespace ferrule {

bool conflicts(const Batch* batch, const Span& span, bool host_writes) {
  return batch && std::ranges::any_of(batch->ranges, [&](const Range& range) {
           return (range.written || host_writes) && range.overlaps(span);
         });
}

Position QueuedUses::after_last_conflict(const Span& span, bool host_writes, const Steps& steps) {
  if (span.nbytes == 0) return {};
  // A LevelMap cannot erase entries, so the index is cleared from time to time to bound its size.
  if (steps.begin >= rebuild_at_) {
    index_ = {};
    base_ = steps.begin;
    indexed_ = {};
    rebuild_at_ = steps.end;
  }
  const Position old_end = std::exchange(recent_ends_[queries_++ % kQueriesBeforeIndex], steps.end);
  for (indexed_ = std::max(indexed_, steps.begin); indexed_ < old_end; ++indexed_) {
    const Batch* batch = steps.batch_at(indexed_);
    if (!batch) continue;
    const uint32_t after = uint32_t(indexed_ + 1 - base_);
    for (const Range& range : batch->ranges) {
      if (range.nbytes == 0 || range.buffer->constants) continue;
      index_.raise(range.begin(), range.end(), {range.written ? after : 0, after});
    }
  }
  for (Position position = steps.end; position > indexed_; --position) {
    if (conflicts(steps.batch_at(position - 1), span, host_writes)) return position;
  }
  const Levels after = index_.highest(span.begin(), span.end());
  return base_ + (host_writes ? after.to_write : after.to_read);
}

}  // namespace ferrule
