// The failed jobs of a queue whose errors the user has not seen.
#pragma once

#include "core/queue/job.h"

namespace ferrule {

// Keeps each failed job until its error is reported, so that no error is lost. To bound memory when
// many jobs fail unobserved, it keeps only a count of some of the jobs that no handle refers to.
//
// The queue's lock must be held for every call. `lost` is the failure that every job gets once the
// device is lost, or null. `add` and `take` may throw bad_alloc.
class UnreportedErrors {
 public:
  // Jobs must be added in the order in which they end.
  void add(const JobRef& job);
  // Marks the job's error as reported. If that error is `lost`, it is reported for all jobs.
  void remove(const Job& job, const Failure& lost);
  const Job* oldest() const { return jobs_.empty() ? nullptr : jobs_.begin()->second.get(); }
  // Marks all errors as reported, and returns the oldest, with the number of later errors and the
  // last one added to its message. Returns null if there is no error. If the oldest is the user's
  // own exception, whose message cannot be extended, only that error is taken.
  Failure take(const Failure& lost);

 private:
  std::map<Position, JobRef> jobs_;  // by Job::end
  size_t dropped_ = 0;               // failed jobs that are counted, but are not in `jobs_`
};

}  // namespace ferrule
