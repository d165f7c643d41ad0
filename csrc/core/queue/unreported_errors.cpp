#include "core/queue/unreported_errors.h"

#include <utility>

namespace ferrule {
namespace {

// Whether the list holds the only reference to `job`. The user then has no handle to wait on, so
// the job cannot be passed to `remove`. A true result stays true, since new references are made
// only from handles.
bool has_no_handle(const JobRef& job) { return job.use_count() == 1; }

}  // namespace

void UnreportedErrors::add(const JobRef& job) {
  constexpr size_t kMaxListed = 64;
  if (jobs_.size() >= kMaxListed) {
    // Replace the last listed job with a count, if neither it nor the job before it has a handle.
    // Nobody can wait on that earlier job, so `remove` cannot empty the list and lose the count.
    // A job that failed with `lost` is never either one: Queue::abandoned_ keeps a reference to it.
    // `take` adds the count to the oldest error, unless that is the user's own exception or `lost`.
    const auto newest = std::prev(jobs_.end());
    if (has_no_handle(newest->second) && has_no_handle(std::prev(newest)->second)) {
      jobs_.erase(newest);
      ++dropped_;
    }
  }
  jobs_.emplace_hint(jobs_.end(), job->end, job);
}

void UnreportedErrors::remove(const Job& job, const Failure& lost) {
  jobs_.erase(job.end);
  if (!lost || job.failure != lost) return;
  while (!jobs_.empty() && jobs_.rbegin()->second->failure == lost) {
    jobs_.erase(std::prev(jobs_.end()));
  }
}

Failure UnreportedErrors::take(const Failure& lost) {
  if (jobs_.empty()) {
    dropped_ = 0;
    return nullptr;
  }
  const Failure first = jobs_.begin()->second->failure, last = jobs_.rbegin()->second->failure;
  const size_t others = jobs_.size() - 1 + dropped_;
  const bool is_users_exception = first->origin() != nullptr;
  if (is_users_exception) {
    jobs_.erase(jobs_.begin());
  } else {
    jobs_.clear();
  }
  if (jobs_.empty()) dropped_ = 0;
  if (others == 0 || first == lost || is_users_exception) return first;
  return std::make_shared<Error>(first->code(),
                                 concat(first->what(), "\n", others,
                                        " later submissions failed too; the last: ", last->what()));
}

}  // namespace ferrule
