// The failed jobs of a queue whose errors nobody has seen.
#pragma once

#include "core/queue/job.h"

namespace ferrule {

// Not thread-safe. `lost` is the failure that every job gets once the device is lost, or null.
class Unreported {
 public:
  // Jobs are added in the order in which they end.
  void add(const JobRef& job);
  // To see that the device was lost is to see it for every job.
  void remove(const Job& job, const Failure& lost);
  const Job* first() const { return jobs_.empty() ? nullptr : jobs_.begin()->second.get(); }
  // Removes the jobs that one error can stand for, and returns that error, or null if none is here.
  Failure take(const Failure& lost);

 private:
  std::map<uint64_t, JobRef> jobs_;  // by Job::end
  size_t beyond_ = 0;  // more of them. Their handles are gone, as is one of those above
};

}  // namespace ferrule
