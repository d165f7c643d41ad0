#include "core/base/notifier.h"

namespace ferrule {

uint64_t Notifier::count() const {
  std::lock_guard lock(mutex_);
  return count_;
}

void Notifier::notify() {
  std::lock_guard lock(mutex_);
  ++count_;
  changed_.notify_all();
}

void Notifier::wait(uint64_t seen, std::chrono::nanoseconds timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return count_ != seen; });
}

}  // namespace ferrule
