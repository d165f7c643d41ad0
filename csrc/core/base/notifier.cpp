#include "core/base/notifier.h"

namespace ferrule {

uint64_t Bell::rings() const {
  std::lock_guard lock(mutex_);
  return rings_;
}

void Bell::ring() {
  std::lock_guard lock(mutex_);
  ++rings_;
  rung_.notify_all();
}

void Bell::wait(uint64_t rings, std::chrono::nanoseconds timeout) {
  std::unique_lock lock(mutex_);
  rung_.wait_for(lock, timeout, [&] { return rings_ != rings; });
}

}  // namespace ferrule
