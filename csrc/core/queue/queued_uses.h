// Finds the queued steps that the host must wait for before it reads or writes a span.
#pragma once

#include <array>
#include <functional>

#include "core/queue/position.h"
#include "core/schedule/level_map.h"
#include "core/seam/batch.h"

namespace ferrule {

// Whether a host access of `span` and `batch` have a hazard: they overlap, and at least one of them
// writes. `batch` may be null.
bool conflicts(const Batch* batch, const Span& span, bool host_writes);

// Most steps end within a few queries, and scanning their ranges is quickest. A step that is still
// queued after kQueriesBeforeIndex queries is put in an index by address. So m host reads beside n
// queued steps cost about m + n, and not m * n.
//
// It owns no step. The queue's lock must be held for every call.
class QueuedUses {
 public:
  // The steps in the queue. Neither `begin` nor `end` may fall from one query to the next.
  struct Steps {
    Position begin, end;
    std::function<const Batch*(Position)> batch_at;
  };

  // The position after the last step that conflicts, or at most `steps.begin` if none does.
  Position after_last_conflict(const Span& span, bool host_writes, const Steps& steps);

 private:
  static constexpr size_t kQueriesBeforeIndex = 32;

  std::array<Position, kQueriesBeforeIndex> recent_ends_ = {};  // `steps.end` at recent queries
  uint64_t queries_ = 0;
  // For each byte, the positions after its last writer and its last user, as offsets from `base_`.
  LevelMap index_;
  Position base_;
  Position indexed_;     // the steps before this position are in the index, or have ended
  Position rebuild_at_;  // the index is cleared once all steps before this position have ended
};

}  // namespace ferrule
