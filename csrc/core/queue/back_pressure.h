// Limits the memory that queued work keeps alive when the host submits faster than the device runs.
#pragma once

#include "core/queue/step.h"
#include "core/seam/backend.h"

namespace ferrule {

// Totals over the jobs and steps that have not ended, held or started. It only counts: blocking is
// up to Queue::make_room. The queue's lock must be held for every call, and no call throws.
class BackPressure {
 public:
  void add_job() { ++jobs_; }
  void remove_job() { --jobs_; }
  void add(const Step& step) {
    staged_bytes_ += step.staged_bytes;
    commands_ += step.commands;
  }
  void remove(const Step& step) {
    staged_bytes_ -= step.staged_bytes;
    commands_ -= step.commands;
  }

  bool is_full() const {
    return jobs_ >= kMaxInFlight || staged_bytes_ >= kMaxStagedBytes ||
           commands_ >= kMaxCommandsInFlight;
  }

 private:
  static constexpr size_t kMaxStagedBytes = 256 << 20;
  static constexpr size_t kMaxCommandsInFlight = 1 << 17;

  size_t jobs_ = 0, staged_bytes_ = 0, commands_ = 0;
};

}  // namespace ferrule
