// Which of a queue's steps the host must wait for before it touches some bytes.
#pragma once

#include <array>
#include <functional>

#include "core/schedule/level_map.h"
#include "core/seam/batch.h"

namespace ferrule {

// Whether `batch`, which may be null, writes `span`, or reads it where the host writes.
bool conflicts(const Batch* batch, const Span& span, bool host_writes);

// Not thread-safe. Most steps end before the host has asked more than a few times, and scanning
// them is quickest. One that outlasts that is indexed, so many reads beside much queued work cost
// their sum and not their product.
class QueuedUses {
 public:
  // The steps in the queue, by position. Both ends only rise from one call to the next.
  struct Steps {
    uint64_t begin, end;
    std::function<const Batch*(uint64_t position)> batch_at;
  };

  // The position after the last step that conflicts, or at most `steps.begin` if none does.
  uint64_t after_last_conflict(const Span& span, bool host_writes, const Steps& steps);

 private:
  static constexpr size_t kScans = 32;

  std::array<uint64_t, kScans> recent_ends_ = {};  // of the queue, at the last questions
  uint64_t questions_ = 0;
  LevelMap index_;  // its levels are positions, counted from `base_`
  uint64_t base_ = 0, indexed_ = 0;
  uint64_t renew_at_ = 0;
};

}  // namespace ferrule
