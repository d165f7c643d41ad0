#include "core/queue/queued_uses.h"

#include <utility>

namespace ferrule {

bool conflicts(const Batch* batch, const Span& span, bool host_writes) {
  return batch && std::ranges::any_of(batch->ranges, [&](const Range& range) {
           return (range.written || host_writes) && range.overlaps(span);
         });
}

uint64_t QueuedUses::after_last_conflict(const Span& span, bool host_writes, const Steps& steps) {
  if (span.nbytes == 0) return 0;
  // The index forgets nothing, so it starts afresh each time that the queue has turned over.
  if (steps.begin >= renew_at_) {
    index_ = {};
    base_ = steps.begin;
    indexed_ = 0;
    renew_at_ = steps.end;
  }
  const uint64_t long_queued = std::exchange(recent_ends_[questions_++ % kScans], steps.end);
  for (indexed_ = std::max(indexed_, steps.begin); indexed_ < long_queued; ++indexed_) {
    const Batch* batch = steps.batch_at(indexed_);
    if (!batch) continue;
    const uint32_t after = uint32_t(indexed_ + 1 - base_);
    for (const Range& range : batch->ranges) {
      if (range.nbytes == 0 || range.buffer->constants) continue;
      index_.raise(range.begin(), range.end(), {range.written ? after : 0, after});
    }
  }
  for (uint64_t position = steps.end; position > indexed_; --position) {
    if (conflicts(steps.batch_at(position - 1), span, host_writes)) return position;
  }
  const Levels after = index_.highest(span.begin(), span.end());
  return base_ + (host_writes ? after.to_write : after.to_read);
}

}  // namespace ferrule
