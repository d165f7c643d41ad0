// A device's one queue. It hands work to the backend in order, holds it on the host behind unmet
// waits, and ends each job once, well or badly.
//
// Whichever thread calls in moves the queue along. A monitor thread does so when none does: at once
// where a signal or a watcher depends on it, and otherwise now and then, to free memory.
#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <thread>

#include "core/base/thread.h"
#include "core/base/waiter.h"
#include "core/pool/sweep_timer.h"
#include "core/queue/event.h"
#include "core/queue/job.h"
#include "core/queue/profile.h"
#include "core/queue/queued_uses.h"
#include "core/queue/unreported.h"
#include "core/seam/backend.h"

namespace ferrule {

struct Step {
  enum class Kind : uint8_t {
    Work,
    Signal,
    Wait,
    Gate,  // a Wait that closing the device meets instead of failing
  };

  Kind kind = Kind::Work;
  Submission work = {};  // its batch may be null or empty
  EventRef event = {};
  uint64_t value = 0;
  // What counts towards back-pressure: memory that only this step keeps alive.
  size_t staged_bytes = 0, commands = 0;
  std::shared_ptr<Profile> profile = {};
};

// Thread-safe.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  // While the host reads or writes a span, later work that conflicts with it does not start.
  class HostAccess;

  Queue(std::shared_ptr<Backend> backend, std::shared_ptr<SweepTimer> timer)
      : backend_(std::move(backend)),
        sweep_timer_(std::move(timer)),
        notifier_(sweep_timer_->notifier()) {}
  ~Queue();

  // Starts the monitor. `owner` is kept alive whenever there is work, and calls `stop` as it dies.
  // The monitor calls `sweep` when the timer is due, with whether the backend has no work.
  void start(std::weak_ptr<void> owner, std::function<void(bool idle)> sweep);
  void stop();

  // Throws if the device is closed or lost.
  void check_usable() const {
    if (unusable_.load(std::memory_order_acquire)) refuse();
  }
  // Blocks while too much is in flight, but never behind held work.
  void make_room(Waiter& waiter);
  // Never blocks. There is at least one step.
  JobRef submit(std::span<Step> steps);

  // Ends whatever the backend has finished.
  void poll();
  bool has_ended(const Job& job);
  // `watcher` is called once the job has ended, with the queue locked: it may only pass word on.
  // Returns a ticket, with which `unwatch` destroys the watcher unless it has been called.
  uint64_t watch(Job& job, std::function<void()> watcher);
  void unwatch(Job& job, uint64_t ticket);

  // Each wait returns false at the waiter's deadline. This one throws nothing of the job's.
  bool wait(const Job& job, Waiter& waiter);
  bool wait(Event& event, uint64_t value, Waiter& waiter);
  // Returns once the event has settled, or the queue has been closed and has drained.
  bool wait_while_open(Event& event, uint64_t value, Waiter& waiter);
  bool wait_for_all(Waiter& waiter);
  // Waits for the work that the backend has, and not for what is held.
  void wait_for_running(Waiter& waiter);
  // These wait until the backend has all of a job, or all the work that writes `span`.
  void wait_for_start(const Job& job, Waiter& waiter) { wait_for_start(job.end, waiter); }
  void wait_for_writers_to_start(const Span& span, Waiter& waiter);
  // What holds the queue up, or nothing.
  std::optional<std::string> obstacle();

  // Throws an ended job's failure, or else an earlier one that nobody has seen.
  void report(const Job& job);
  void mark_reported(const Job& job);
  // Throws the first failure that nobody has seen, and leaves it unseen.
  void throw_unreported();
  // One error for all that nobody has seen, which now count as seen.
  Failure take_unreported();

  // Refuses new work, opens gates, fails waits that nothing queued can meet, and drains.
  bool close(Waiter& waiter);
  bool is_closed() const { return closed_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Entry : Step {
    JobRef job;
    uint64_t serial = 0;  // once started: it has ended when the backend's has
    bool submitted = false;
    std::vector<Interval> timings = {};
  };
  struct Guard {
    const Span& span;
    bool writes;
    uint64_t from;  // the first position that it holds up
    std::thread::id thread = std::this_thread::get_id();

    bool holds_up(const Entry& entry, uint64_t position) const;
  };

  [[noreturn]] void refuse() const;
  void pump();
  bool start_next();
  bool may_start_work(const Entry& entry, uint64_t position) const;
  void retire_ended();
  void retire(Entry& entry);
  void lose(const Error& error);
  void monitor(const std::function<void(bool idle)>& sweep);
  uint64_t urgent_serial() const;
  uint64_t after_last_conflict(const Span& span, bool host_writes);
  uint64_t end_position() const { return ended_ + entries_.size(); }
  std::optional<std::string> obstacle_locked() const;
  void check_may_wait(Waiter& waiter) const;
  void check_not_interrupting() const;
  void nap(uint64_t serial, uint64_t notified, std::chrono::nanoseconds longest);
  template <class Done, class Serial>
  bool wait_until(Waiter& waiter, Done done, Serial serial_to_sleep_on);
  void wait_for_start(uint64_t position, Waiter& waiter);
  bool wait_for_position(uint64_t position, Waiter& waiter);

  const std::shared_ptr<Backend> backend_;
  const std::shared_ptr<SweepTimer> sweep_timer_;
  const std::shared_ptr<Notifier> notifier_;
  std::atomic<bool> unusable_ = false, closed_ = false;
  Thread monitor_;

  mutable std::mutex mutex_;
  // Steps are numbered by position. Those below `ended_` are gone; those below `started_` are with
  // the backend, or only wait their turn to end; the rest are held.
  std::deque<Entry> entries_;
  uint64_t ended_ = 0, started_ = 0;
  uint64_t submitted_serial_ = 0, ended_serial_ = 0;
  size_t jobs_ = 0, staged_bytes_ = 0, commands_ = 0;
  std::list<Guard> guards_;
  QueuedUses uses_;
  uint64_t last_ticket_ = 0;
  Unreported unreported_;
  Failure lost_;
  std::deque<Entry> abandoned_;  // what a lost device may still be reading
  std::weak_ptr<void> owner_;
  std::shared_ptr<void> busy_owner_;
  bool monitor_asleep_ = false, stopped_ = false;
};

class Queue::HostAccess {
 public:
  HostAccess(Queue& queue, const Span& span, bool writes);
  ~HostAccess();
  HostAccess(const HostAccess&) = delete;

  // Whether nothing was queued before this access.
  bool is_first() const { return first_; }
  void wait_for_writers(Waiter& waiter);
  // Waits for earlier work that reads the span, but not for what an event or a gate holds.
  void wait_for_readers(Waiter& waiter);

 private:
  Queue& queue_;
  std::list<Guard>::iterator guard_;
  uint64_t after_writers_;
  bool first_;
};

}  // namespace ferrule
