// What a handle to submitted work refers to.
#pragma once

#include <functional>
#include <map>

#include "core/base/error.h"

namespace ferrule {

// One commit, replay or staged write. Its fields are the queue's, and `failure` is fixed by the
// time that Queue::has_ended is true.
struct Job {
  uint64_t end = 0;  // the position after its last step
  Failure failure;
  bool skips = false;                                  // its work that has not started never will
  std::map<uint64_t, std::function<void()>> watchers;  // by ticket
};

using JobRef = std::shared_ptr<Job>;

}  // namespace ferrule
