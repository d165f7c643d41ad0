// The order of a queue's steps, and how far they have come.
#pragma once

#include <deque>
#include <utility>

#include "core/queue/job.h"
#include "core/queue/printouts.h"
#include "core/queue/step.h"

namespace ferrule {

struct QueuedStep : Step {
  JobRef job;
  // Set when the step starts, to the backend's latest serial: the step's own if it is `submitted`,
  // and otherwise that of the work before it. The step can end once that serial has ended.
  Serial serial = kNoSerial;
  bool submitted = false;  // Backend::submit accepted `work`, so Backend::finish must be called
  std::vector<Interval> timings = {};
  PrintQuota::Ticket print_ticket = {};  // null unless the step has started, and prints
};

// Owns the steps that have not ended. Steps start in order and end in order, so two positions give
// the state of every step:
//
//        ended, and gone  |     started     |     held     |
//      -------------------+-----------------+--------------+---> position
//                      ended()          started()        end()
//
// The queue's lock must be held for every call. Only `push` and `take_all` throw (bad_alloc).
class StepList {
 public:
  Position ended() const { return ended_; }
  Position started() const { return started_; }
  Position end() const { return ended_ + steps_.size(); }
  bool empty() const { return steps_.empty(); }
  bool any_started() const { return ended_ < started_; }
  bool any_held() const { return started_ < end(); }

  // The step must be in the list.
  const QueuedStep& operator[](Position position) const { return steps_[position - ended_]; }
  const QueuedStep& oldest() const { return steps_.front(); }
  QueuedStep& oldest() { return steps_.front(); }
  QueuedStep& first_held() { return steps_[started_ - ended_]; }
  // The serial whose end lets the oldest step end, or kNoSerial if that step has not started.
  Serial oldest_serial() const { return any_started() ? oldest().serial : kNoSerial; }

  void push(Step&& step, const JobRef& job) { steps_.push_back({std::move(step), job}); }
  void mark_started() { ++started_; }
  // Ending the oldest step takes two calls, so that the caller can use the step between them.
  // Positions cannot be looked up until the second call.
  void mark_ended() { ++ended_; }
  void pop_ended() { steps_.pop_front(); }

  // For a lost device: call `take_all`, `mark_ended` for each step, and then `mark_none_started`.
  std::deque<QueuedStep> take_all() { return std::exchange(steps_, {}); }
  void mark_none_started() { started_ = ended_; }

 private:
  std::deque<QueuedStep> steps_;
  Position ended_, started_;
};

}  // namespace ferrule
