// The state behind a handle to submitted work.
#pragma once

#include <functional>
#include <map>

#include "core/base/error.h"
#include "core/queue/position.h"

namespace ferrule {

// The steps of one commit, replay or staged write. The queue's lock guards the fields, but once
// Queue::has_ended is true, `failure` never changes and any thread may read it.
struct Job {
  Position end;  // the position after the job's last step
  Failure failure;
  // A wait or a Backend::submit failed, so the job's remaining waits and work are skipped.
  bool skips_rest = false;
  std::map<uint64_t, std::function<void()>> watchers;  // by the ticket that Queue::watch returned
};

using JobRef = std::shared_ptr<Job>;

}  // namespace ferrule
