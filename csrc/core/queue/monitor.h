// The thread that advances a queue when no caller does, and sweeps the device's idle memory.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "core/base/thread.h"
#include "core/pool/sweep_timer.h"
#include "core/queue/position.h"

namespace ferrule {

class Queue;

// The monitor advances the queue promptly when a signal, a watcher, a printout or a held step
// depends on it. Otherwise it looks every Waiter::kSlice, to free the memory of ended work. When no
// step is running, it sleeps until notified.
//
// A Monitor is a member of its queue, and its thread keeps that queue alive until `stop`. The
// queue's lock guards the monitor's flags. Errors of work go to their jobs, as on any other thread.
class Monitor {
 public:
  // Frees memory that is kept for reuse. `idle` says that the backend has no work.
  using Sweep = std::function<void(bool idle)>;

  Monitor(Queue& queue, std::shared_ptr<SweepTimer> timer)
      : queue_(queue), sweep_timer_(std::move(timer)) {}

  // Notifying this wakes the monitor, unless it is in a short wait for the backend.
  const std::shared_ptr<Notifier>& notifier() const { return sweep_timer_->notifier(); }

  // The thread calls `sweep`, with no lock held, whenever the timer is due. Throws OutOfMemory if
  // the system has no thread to give.
  void start(Sweep sweep);
  // Takes the queue's lock, and joins the thread. The monitor's own thread may call this too, when
  // it drops the last reference to the device. The thread is then detached.
  void stop();
  // Whether the monitor has gone to sleep since the last call. If so, the caller must notify it.
  bool take_asleep_locked() { return std::exchange(asleep_, false); }

 private:
  void run(const Sweep& sweep);
  // The earliest serial whose end must be noticed promptly, or kNoSerial.
  Serial urgent_serial_locked() const;

  Queue& queue_;
  const std::shared_ptr<SweepTimer> sweep_timer_;
  Thread thread_;
  bool asleep_ = false, stopped_ = false;
};

}  // namespace ferrule
