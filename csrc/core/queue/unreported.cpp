#include "core/queue/unreported.h"

#include <utility>

namespace ferrule {

void Unreported::add(const JobRef& job) {
  constexpr size_t kMaxListed = 64;
  // One with no handle stays listed, so that it takes `take` to empty the list.
  if (jobs_.size() >= kMaxListed) {
    const auto last = std::prev(jobs_.end());
    if (last->second.use_count() == 1 && std::prev(last)->second.use_count() == 1) {
      jobs_.erase(last);
      ++beyond_;
    }
  }
  jobs_.emplace_hint(jobs_.end(), job->end, job);
}

void Unreported::remove(const Job& job, const Failure& lost) {
  jobs_.erase(job.end);
  if (!lost || job.failure != lost) return;
  while (!jobs_.empty() && jobs_.rbegin()->second->failure == lost) {
    jobs_.erase(std::prev(jobs_.end()));
  }
}

Failure Unreported::take(const Failure& lost) {
  if (jobs_.empty()) return beyond_ = 0, nullptr;
  const Failure first = jobs_.begin()->second->failure, last = jobs_.rbegin()->second->failure;
  const size_t others = jobs_.size() - 1 + beyond_;
  // The message of a caller's own error is not ours to add to, so the others are reported next.
  first->origin() ? void(jobs_.erase(jobs_.begin())) : jobs_.clear();
  if (jobs_.empty()) beyond_ = 0;
  if (others == 0 || first == lost || first->origin()) return first;
  return std::make_shared<Error>(first->code(),
                                 concat(first->what(), "\n", others,
                                        " later submissions failed too; the last: ", last->what()));
}

}  // namespace ferrule
