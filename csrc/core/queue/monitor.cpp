#include "core/queue/monitor.h"

#include "core/queue/queue.h"

namespace ferrule {

void Monitor::start(Sweep sweep) {
  thread_ = Thread("ferrule-queue",
                   [queue = queue_.shared_from_this(), sweep] { queue->monitor_.run(sweep); });
}

void Monitor::stop() {
  Queue::Lock lock(queue_.mutex_);
  stopped_ = true;
  const Thread joined_on_return = std::move(thread_);
  lock.unlock();
  queue_.notifier_->notify();
}

Serial Monitor::urgent_serial_locked() const {
  const StepList& steps = queue_.steps_;
  if (!steps.any_started()) return kNoSerial;
  // Held work may be waiting only for room in the backend.
  if (queue_.backend_is_full_locked() && steps.any_held()) return steps.oldest().serial;
  for (Position position = steps.ended(); position < steps.started(); ++position) {
    const QueuedStep& step = steps[position];
    const bool ends_watched_job = step.job->end == position + 1 && !step.job->watchers.empty();
    if (ends_watched_job || step.kind == Step::Kind::Signal || step.print_ticket)
      return step.serial;
  }
  return kNoSerial;
}

void Monitor::run(const Sweep& sweep) {
  using namespace std::chrono_literals;
  const StepList& steps = queue_.steps_;
  Position started_when_last_idle;
  while (true) {
    const uint64_t notified = queue_.notifier_->count();
    Queue::Lock lock(queue_.mutex_);
    if (stopped_) return;
    // Advancing may drop the queue's reference to the device. The device's destructor takes the
    // queue's lock, so this copy delays it until the lock is released.
    std::shared_ptr<void> owner = queue_.busy_owner_;
    queue_.advance_locked();
    const Serial urgent = urgent_serial_locked();
    const bool idle = !steps.any_started();
    // Sleep only if no step has started since the last idle round. A caller that keeps submitting
    // then never pays for waking the monitor.
    const bool asleep = idle && started_when_last_idle == steps.started();
    if (idle) started_when_last_idle = steps.started();
    asleep_ = asleep;
    lock.unlock();
    owner.reset();
    if (sweep_timer_->take_due()) sweep(idle);
    const std::chrono::nanoseconds longest = urgent != kNoSerial ? 5ms
                                             : asleep            ? 24h
                                                                 : Waiter::kSlice;
    queue_.nap(urgent, notified, sweep_timer_->shorten(longest));
  }
}

}  // namespace ferrule
