// A device's one queue. It hands work to the backend in order, holds work on the host behind unmet
// waits, and ends each job exactly once, with or without an error.
//
// Every step passes through three states, and never overtakes another step:
//
//           submit            start_next_locked               retire_ended_locked
//   caller --------> HELD ------------------------> STARTED ------------------------> ENDED
//
//   HELD     On the host. The first held step starts unless it waits for an event, conflicts with a
//            host access, finds the backend full, or prints while too much text is unwritten.
//   STARTED  Work is with the backend. Any other step only waits for the steps before it to end.
//   ENDED    The step's memory is released and its signal given. A job ends with its last step.
//
// If the device is lost, all held and started steps end at once, with that error.
//
// Queue coordinates these parts, under one lock:
//
//   StepList          the steps, and the state of each
//   BackPressure      when a submitter must wait for earlier work
//   HostGuards        the host accesses that later work must wait for
//   QueuedUses        the earlier work that a host access must wait for
//   UnreportedErrors  the failures that the user has not seen
//   PrintQuota        how many print logs may exist, from their work's start until they are written
//   Monitor           the thread that advances the queue when no caller does
//
// queue.cpp moves steps from state to state, and waits.cpp has every call that waits for them.
#pragma once

#include <atomic>

#include "core/base/waiter.h"
#include "core/queue/back_pressure.h"
#include "core/queue/host_guards.h"
#include "core/queue/monitor.h"
#include "core/queue/queued_uses.h"
#include "core/queue/step_list.h"
#include "core/queue/unreported_errors.h"
#include "core/seam/backend.h"

namespace ferrule {

// Thread-safe. A caller must hold a reference to the queue's owner, which is the Device. Any thread
// that submits, polls or waits also advances the queue.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  class HostAccess;

  Queue(std::shared_ptr<Backend> backend, std::shared_ptr<SweepTimer> timer)
      : backend_(std::move(backend)),
        monitor_(*this, std::move(timer)),
        notifier_(monitor_.notifier()) {}
  ~Queue();

  // Starts the monitor. The queue keeps `owner` alive while there is work, and the owner's
  // destructor must call `stop`.
  void start(std::weak_ptr<void> owner, Monitor::Sweep sweep);
  void stop() { monitor_.stop(); }

  // Submitting

  // Throws if the device is closed or lost.
  void check_usable() const {
    if (unusable_.load(std::memory_order_acquire)) refuse();
  }
  // Back-pressure: blocks while too much work is queued. It does not block if all of that work is
  // held by an event, since the caller may be the thread that will signal that event.
  void make_room(Waiter& waiter);
  // Moves `steps`, of which there is at least one, into the queue as one job. Never blocks.
  JobRef submit(std::span<Step> steps);

  // Following progress without blocking

  // Ends the steps that the backend has finished, and starts the held steps that can start.
  void poll();
  bool has_ended(const Job& job);
  // Calls `watcher` once the job has ended, with the queue locked, so the watcher must not block or
  // call the queue. Returns a ticket, with which `unwatch` destroys a watcher not yet called.
  uint64_t watch(Job& job, std::function<void()> watcher);
  void unwatch(Job& job, uint64_t ticket);
  // Describes the event or gate that the first held step waits for, if it waits for one.
  std::optional<std::string> obstacle();

  // Waiting. A wait that returns a bool returns false at the waiter's deadline. Before any wait
  // returns, what this queue's ended work printed has been written: see printouts.h.

  // Does not throw the job's failure: see `report`.
  bool wait(const Job& job, Waiter& waiter);
  // Throws the event's failure, if the event fails before it reaches `value`.
  bool wait(Event& event, uint64_t value, Waiter& waiter);
  // Waits until the event reaches `value` or fails, or the queue is closed and empty.
  bool wait_while_open(Event& event, uint64_t value, Waiter& waiter);
  bool wait_for_all(Waiter& waiter);
  // Waits for the started steps, and not for the held steps.
  void wait_for_running(Waiter& waiter);
  // Waits until every step of `job` has started.
  void wait_for_start(const Job& job, Waiter& waiter) { wait_for_start(job.end, waiter); }
  // Waits until every queued step that writes `span` has started. If any work up to there prints,
  // it waits for that work to end.
  void wait_for_writers_to_start(const Span& span, Waiter& waiter);

  // Errors

  // `job` has ended. Throws its failure, which then counts as reported. If the job succeeded,
  // throws the oldest unreported failure of an earlier job, which stays unreported.
  void report(const Job& job);
  void mark_reported(const Job& job);
  // Throws the oldest unreported failure, which stays unreported.
  void throw_unreported();
  // See UnreportedErrors::take.
  Failure take_unreported();

  // Refuses new work, opens gates, fails the waits that no queued signal can meet, and waits for
  // every step to end.
  bool close(Waiter& waiter);
  bool is_closed() const { return closed_; }

 private:
  friend Monitor;
  using Lock = std::unique_lock<std::mutex>;

  // A method whose name ends in `_locked` needs `mutex_` held. Call the other methods without the
  // lock, except `refuse`, which works either way.

  [[noreturn]] void refuse() const;
  // Ends and starts steps until no step can move.
  void advance_locked();
  // These four return false if no step started.
  bool start_next_locked();
  bool try_start_locked(QueuedStep& step);
  bool try_pass_wait_locked(QueuedStep& step);
  bool try_submit_locked(QueuedStep& step);
  bool backend_is_full_locked() const { return submitted_serial_ - ended_serial_ >= kMaxInFlight; }
  // Whether the first held step cannot start until an earlier printout has been written.
  bool waits_for_print_ticket_locked() const;
  void retire_ended_locked();
  // Collects a submitted step's report and timings from the backend. Throws only DeviceLost.
  void finish_locked(QueuedStep& step);
  // Ends the oldest step, and its job if the step is the job's last.
  void retire_locked(QueuedStep& step);
  void lose_device_locked(const Error& error);
  std::optional<std::string> obstacle_locked() const;

  // Advances the queue and sleeps, in turn, until `done()`. Before each sleep, `wake_on()` gives
  // the serial for `nap`, or throws to refuse the wait. Both are called with the lock held.
  template <class Done, class WakeOn>
  bool wait_until(Waiter& waiter, Done done, WakeOn wake_on);
  // These two wait for every step before `position`.
  bool wait_for_end(Position position, Waiter& waiter);
  void wait_for_start(Position position, Waiter& waiter);
  // Sleeps for at most `longest`: until the backend ends `serial`, or with kNoSerial, until the
  // notifier's count moves on from `notified`.
  void nap(Serial serial, uint64_t notified, std::chrono::nanoseconds longest);
  void check_may_wait_locked(Waiter& waiter) const;
  void check_no_self_deadlock_locked() const;
  Position after_last_conflict_locked(const Span& span, bool host_writes);

  const std::shared_ptr<Backend> backend_;
  Monitor monitor_;
  const std::shared_ptr<Notifier> notifier_;  // wakes the monitor, and callers in `nap`
  std::atomic<bool> unusable_ = false;        // closed or lost
  std::atomic<bool> closed_ = false;

  mutable std::mutex mutex_;  // guards every member below
  StepList steps_;
  Serial submitted_serial_, ended_serial_;  // the latest of each
  BackPressure back_pressure_;
  HostGuards guards_;
  QueuedUses uses_;
  PrintQuota print_quota_{notifier_};
  Position after_last_print_;  // the position after the latest step that prints
  uint64_t printouts_ = 0;     // how many the process had made, up to this queue's latest
  uint64_t last_ticket_ = 0;
  UnreportedErrors unreported_;
  Failure lost_;                      // null unless the device is lost. It is set only once
  std::deque<QueuedStep> abandoned_;  // kept because a lost device may still read their memory
  std::weak_ptr<void> owner_;
  std::shared_ptr<void> busy_owner_;  // `owner_`, kept alive while there are steps
};

// One read or write of `span` by the host. While the HostAccess lives, conflicting work that is
// queued after it does not start. The queue and `span` must outlive it.
class Queue::HostAccess {
 public:
  HostAccess(Queue& queue, const Span& span, bool writes);
  ~HostAccess();
  HostAccess(const HostAccess&) = delete;

  // Whether this access began with no step queued and no other access in progress.
  bool is_first() const { return first_; }
  // For a read: waits for the earlier work and the earlier host accesses that write the span.
  void wait_for_writers(Waiter& waiter);
  // Waits for the earlier work that uses the span, except work that an event or a gate holds.
  void wait_for_readers(Waiter& waiter);

 private:
  Queue& queue_;
  HostGuards::Handle guard_;
  Position after_writers_;
  bool first_;
};

}  // namespace ferrule
