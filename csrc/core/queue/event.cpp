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
  ring_all();
}

void Event::fail(Failure failure) {
  std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_ = std::move(failure);
  ring_all();
}

Event::Status Event::poll(uint64_t value, const std::shared_ptr<Bell>& bell) {
  std::lock_guard lock(mutex_);
  if (value_ >= value) return {true, nullptr};
  if (!failure_ && std::ranges::find(bells_, bell) == bells_.end()) bells_.push_back(bell);
  return {false, failure_};
}

void Event::ring_all() {
  for (const auto& bell : bells_) bell->ring();
  bells_.clear();
}

}  // namespace ferrule
