// The calls of Queue and Queue::HostAccess that block. All are built on `wait_until`.
#include "core/queue/queue.h"

namespace ferrule {

template <class Done, class WakeOn>
bool Queue::wait_until(Waiter& waiter, Done done, WakeOn wake_on) {
  constexpr auto kWarnAfter = std::chrono::seconds(10);
  constexpr auto kNotStuck = Waiter::Clock::time_point::max();
  auto stuck_since = kNotStuck;
  bool warned = false;
  while (true) {
    const uint64_t notified = notifier_->count();
    Lock lock(mutex_);
    advance_locked();
    const uint64_t printouts = printouts_;
    if (done()) {
      lock.unlock();
      Printouts::flush(printouts, waiter);
      return true;
    }
    const Serial serial = wake_on();
    const auto obstacle = serial != kNoSerial || warned ? std::nullopt : obstacle_locked();
    lock.unlock();
    if (!obstacle) {
      stuck_since = kNotStuck;
    } else if (stuck_since == kNotStuck) {
      stuck_since = Waiter::Clock::now();
    } else if (Waiter::Clock::now() - stuck_since >= kWarnAfter) {
      warned = true;
      waiter.warn(concat("this wait has been stuck for ten seconds behind work that waits for ",
                         *obstacle));
    }
    // Writing takes the place of a nap, since held work may need the printout's ticket.
    const bool wrote = Printouts::try_write_one(printouts);
    const auto rest = [&](auto longest) {
      if (!wrote) nap(serial, notified, longest);
    };
    if (!waiter.sleep(rest)) return false;
  }
}

void Queue::nap(Serial serial, uint64_t notified, std::chrono::nanoseconds longest) {
  if (serial == kNoSerial) return notifier_->wait(notified, longest);
  try {
    backend_->wait(serial.value(), longest);
  } catch (const Error&) {
    // The next `advance_locked` gets the same error, after it has retired the work that succeeded.
  }
}

void Queue::check_may_wait_locked(Waiter& waiter) const {
  waiter.check_may_wait();
  check_no_self_deadlock_locked();
}

// A Python signal handler runs inside the wait that it interrupts. If that wait is a host read's,
// the read's guard stays until the handler returns, so the handler must not wait for work that the
// guard blocks.
void Queue::check_no_self_deadlock_locked() const {
  if (steps_.empty()) return;
  if (!guards_.this_thread_blocks(steps_.oldest().work.batch.get(), steps_.ended())) return;
  fail(Errc::State,
       "this wait is in a signal handler that interrupted a read, and the work that it waits for "
       "overwrites those bytes; raise from the handler or set a flag there, and wait afterwards");
}

// Waiting for steps

bool Queue::wait_for_end(Position position, Waiter& waiter) {
  const auto done = [&] { return steps_.ended() >= position; };
  return wait_until(waiter, done, [&] {
    check_may_wait_locked(waiter);
    // If the last of the steps is still held, wake whenever a step ends, to start more.
    return position <= steps_.started() ? steps_[position - 1].serial : steps_.oldest_serial();
  });
}

void Queue::wait_for_start(Position position, Waiter& waiter) {
  const auto done = [&] { return steps_.started() >= position; };
  wait_until(waiter, done, [&] {
    check_may_wait_locked(waiter);
    return steps_.oldest_serial();
  });
}

bool Queue::wait(const Job& job, Waiter& waiter) { return wait_for_end(job.end, waiter); }

bool Queue::wait_for_all(Waiter& waiter) {
  Lock lock(mutex_);
  const Position position = steps_.end();
  lock.unlock();
  return wait_for_end(position, waiter);
}

void Queue::wait_for_running(Waiter& waiter) {
  Lock lock(mutex_);
  const Position position = steps_.started();
  const Serial serial = submitted_serial_;
  lock.unlock();
  wait_until(waiter, [&] { return steps_.ended() >= position; }, [&] { return serial; });
}

void Queue::wait_for_writers_to_start(const Span& span, Waiter& waiter) {
  Lock lock(mutex_);
  const Position position = after_last_conflict_locked(span, false);
  const Position after_prints = std::min(position, after_last_print_);
  const bool may_print = steps_.ended() < after_prints;
  lock.unlock();
  if (may_print) wait_for_end(after_prints, waiter);
  wait_for_start(position, waiter);
}

void Queue::make_room(Waiter& waiter) {
  const auto has_room = [&] {
    return !back_pressure_.is_full() || !(steps_.any_started() || waits_for_print_ticket_locked());
  };
  Lock lock(mutex_);
  if (has_room()) return;
  lock.unlock();
  wait_until(waiter, has_room, [&] { return steps_.oldest_serial(); });
}

bool Queue::close(Waiter& waiter) {
  Lock lock(mutex_);
  advance_locked();
  if (!steps_.empty()) waiter.check_may_wait();  // if this throws, the queue stays open
  // In this order, since `refuse` reads `closed_` without the lock once it has seen `unusable_`.
  closed_ = true;
  unusable_ = true;
  lock.unlock();
  notifier_->notify();
  return wait_for_all(waiter);
}

// Waiting for events

bool Queue::wait(Event& event, uint64_t value, Waiter& waiter) {
  Event::Status status;
  const auto done = [&] {
    status = event.poll(value, notifier_);
    return status.settled();
  };
  wait_until(waiter, done, [&] {
    check_may_wait_locked(waiter);
    return kNoSerial;
  });
  if (status.failure) throw *status.failure;
  return status.reached;
}

bool Queue::wait_while_open(Event& event, uint64_t value, Waiter& waiter) {
  const auto done = [&] {
    return event.poll(value, notifier_).settled() || (closed_ && steps_.empty());
  };
  return wait_until(waiter, done, [&] {
    check_may_wait_locked(waiter);
    return kNoSerial;
  });
}

// Host access

Position Queue::after_last_conflict_locked(const Span& span, bool host_writes) {
  const auto batch_at = [&](Position position) { return steps_[position].work.batch.get(); };
  return uses_.after_last_conflict(span, host_writes, {steps_.ended(), steps_.end(), batch_at});
}

Queue::HostAccess::HostAccess(Queue& queue, const Span& span, bool writes) : queue_(queue) {
  Lock lock(queue.mutex_);
  queue.advance_locked();
  first_ = queue.steps_.empty() && queue.guards_.empty();
  if (!writes) after_writers_ = queue.after_last_conflict_locked(span, false);
  guard_ = queue.guards_.add(span, writes, queue.steps_.end());
}

Queue::HostAccess::~HostAccess() {
  Lock lock(queue_.mutex_);
  queue_.guards_.remove(guard_);
  // A held step or another access may have been waiting for this guard.
  if (queue_.steps_.any_held() || !queue_.guards_.empty()) queue_.notifier_->notify();
}

void Queue::HostAccess::wait_for_writers(Waiter& waiter) {
  queue_.wait_for_end(after_writers_, waiter);
  const auto done = [&] { return !queue_.guards_.has_earlier_write(guard_); };
  queue_.wait_until(waiter, done, [] { return kNoSerial; });
}

// This wait skips Waiter::check_may_wait, so a completion callback may use it. It cannot deadlock
// there, because it never waits for work that an event holds.
void Queue::HostAccess::wait_for_readers(Waiter& waiter) {
  const StepList& steps = queue_.steps_;
  Lock lock(queue_.mutex_);
  const Position position =
      std::min(queue_.after_last_conflict_locked(guard_->span, true), guard_->from);
  lock.unlock();
  const auto done = [&] {
    if (steps.ended() >= position) return true;
    return !steps.any_started() && queue_.obstacle_locked().has_value();
  };
  queue_.wait_until(waiter, done, [&] {
    queue_.check_no_self_deadlock_locked();
    return steps.oldest_serial();
  });
}

}  // namespace ferrule
