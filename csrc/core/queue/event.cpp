#include "core/queue/event.h"

#include <algorithm>

namespace ferrule {

uint64_t Event::value() const {
  std::lock_guard lock(mutex_);
  return value_;
}

void Event::signal(uint64_t value) {
  std::lock_guard lock(mutex_);
  if (failure_ || value <= value_) return;
  value_ = value;
  notify_all();
}

void Event::fail(Failure failure) {
  std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_ = std::move(failure);
  notify_all();
}

Event::Status Event::poll(uint64_t value, const std::shared_ptr<Notifier>& notifier) {
  std::lock_guard lock(mutex_);
  if (value_ >= value) return {true, nullptr};
  if (!failure_ && std::ranges::find(notifiers_, notifier) == notifiers_.end())
    notifiers_.push_back(notifier);
  return {false, failure_};
}

void Event::notify_all() {
  for (const auto& notifier : notifiers_) notifier->notify();
  notifiers_.clear();
}

}  // namespace ferrule
