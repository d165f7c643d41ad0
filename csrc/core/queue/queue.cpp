#include "core/queue/queue.h"

#include <cstdio>

#include "core/queue/fault.h"

namespace ferrule {
namespace {

// A job keeps its first error.
void fail_job(Job& job, const Error& error) {
  if (!job.failure) job.failure = std::make_shared<Error>(error);
}

}  // namespace

Queue::~Queue() {
  if (const Failure unseen = take_unreported()) {
    std::fprintf(stderr, "ferrule: work failed and nothing waited for it: %s\n", unseen->what());
  }
}

void Queue::start(std::weak_ptr<void> owner, Monitor::Sweep sweep) {
  owner_ = std::move(owner);
  monitor_.start(std::move(sweep));
}

void Queue::refuse() const {
  if (closed_) fail(Errc::State, "the device is closed; open a new fr.Device");
  throw *lost_;
}

JobRef Queue::submit(std::span<Step> steps) {
  const auto job = std::make_shared<Job>();
  Lock lock(mutex_);
  check_usable();
  if (!busy_owner_) busy_owner_ = owner_.lock();
  job->end = steps_.end() + steps.size();
  back_pressure_.add_job();
  for (Step& step : steps) {
    back_pressure_.add(step);
    if (step.prints()) {
      Printouts::expect();
      after_last_print_ = steps_.end() + 1;
    }
    steps_.push(std::move(step), job);
  }
  // Start the new steps first, so that the device works while the host retires old steps.
  while (start_next_locked()) {
  }
  advance_locked();
  if (monitor_.take_asleep_locked() || steps_.any_held()) notifier_->notify();
  return job;
}

void Queue::advance_locked() {
  do {
    retire_ended_locked();
  } while (start_next_locked());
  // This cannot destroy the device under the lock: the caller holds a reference too.
  if (steps_.empty()) busy_owner_.reset();
}

// Held to started

bool Queue::start_next_locked() {
  if (!steps_.any_held()) return false;
  QueuedStep& step = steps_.first_held();
  if (!try_start_locked(step)) return false;
  step.serial = submitted_serial_;
  steps_.mark_started();
  // The monitor must notice promptly when such a step ends.
  if (step.kind == Step::Kind::Signal || step.print_ticket || !step.job->watchers.empty()) {
    notifier_->notify();
  }
  return true;
}

[[gnu::always_inline]] inline bool Queue::try_start_locked(QueuedStep& step) {
  const bool is_gate = step.kind == Step::Kind::Gate;
  if (step.job->skips_rest || (is_gate && closed_)) return true;
  if (is_gate || step.kind == Step::Kind::Wait) return try_pass_wait_locked(step);
  if (step.work.batch && !step.work.batch->commands.empty()) return try_submit_locked(step);
  return true;  // a signal, or empty work
}

bool Queue::try_pass_wait_locked(QueuedStep& step) {
  Event::Status status = step.event->poll(step.value, notifier_);
  // After `close`, an unmet wait fails, but only once no earlier step is running: such a step may
  // yet signal the event.
  if (!status.settled() && closed_ && !steps_.any_started()) {
    status.failure = std::make_shared<Error>(
        Errc::State, concat("the device was closed while this work waited for ", *obstacle_locked(),
                            "; signal the event before closing"));
  }
  if (!status.settled()) return false;
  if (status.failure) fail_job(*step.job, *status.failure);
  step.job->skips_rest = !status.reached;
  return true;
}

// A step that the backend refuses still counts as started, so that its job ends in order.
[[gnu::always_inline]] inline bool Queue::try_submit_locked(QueuedStep& step) {
  if (backend_is_full_locked() || guards_.any_blocks(step.work.batch.get(), steps_.started())) {
    return false;
  }
  if (step.prints() && print_quota_.is_used_up()) return false;
  Job& job = *step.job;
  try {
    if (step.prints()) step.print_ticket = print_quota_.take();
    if (step.profile) {
      step.timings.resize(step.work.batch->commands.size());
      step.work.timings = step.timings.data();
    }
    backend_->submit(step.work, (submitted_serial_ + 1).value());
    ++submitted_serial_;
    step.submitted = true;
  } catch (const Error& error) {
    if (error.code() == Errc::DeviceLost) {
      lose_device_locked(error);
      return false;
    }
    fail_job(job, error);
    job.skips_rest = true;
  } catch (const std::bad_alloc&) {
    fail_job(job, {Errc::OutOfMemory, "the host ran out of memory while it submitted the work"});
    job.skips_rest = true;
  }
  return true;
}

bool Queue::waits_for_print_ticket_locked() const {
  return steps_.any_held() && steps_[steps_.started()].prints() && print_quota_.is_used_up();
}

// Started to ended

void Queue::retire_ended_locked() {
  try {
    Serial known_ended = ended_serial_;
    while (steps_.any_started()) {
      QueuedStep& step = steps_.oldest();
      if (step.serial > known_ended) known_ended = Serial(backend_->wait(step.serial.value(), {}));
      if (step.serial > known_ended) return;
      if (step.submitted) finish_locked(step);
      ended_serial_ = step.serial;
      step.work = {};  // before the signal, so that a woken thread finds the memory in the pool
      retire_locked(step);
      steps_.pop_ended();
    }
  } catch (const Error& error) {
    lose_device_locked(error);
  }
}

[[gnu::always_inline]] inline void Queue::finish_locked(QueuedStep& step) {
  try {
    const Batch& batch = *step.work.batch;
    Report report = backend_->finish(step.serial.value());
    if (report.refusal) fail_job(*step.job, *report.refusal);
    if (const auto& fault = report.fault) {
      fail_job(*step.job, describe_fault(*fault, find_pipeline(batch, fault->pipeline)));
    }
    if (!report.prints.words.empty()) {
      printouts_ = Printouts::of_process().add(
          {std::move(report.prints), batch, std::move(step.print_ticket)});
    }
    if (step.profile && !report.refusal) step.profile->add(batch, step.timings);
  } catch (const Error& error) {
    if (error.code() == Errc::DeviceLost) throw;
    fail_job(*step.job, error);
  } catch (const std::bad_alloc&) {
    fail_job(*step.job, {Errc::OutOfMemory, "the host ran out of memory for the work's report"});
  }
}

void Queue::retire_locked(QueuedStep& step) {
  Job& job = *step.job;
  back_pressure_.remove(step);
  if (step.kind == Step::Kind::Signal) {
    if (job.failure) {
      step.event->fail(job.failure);
    } else {
      step.event->signal(step.value);
    }
  }
  steps_.mark_ended();
  if (steps_.ended() != job.end) return;
  back_pressure_.remove_job();
  if (job.failure) unreported_.add(step.job);
  for (const auto& [_, watcher] : std::exchange(job.watchers, {})) watcher();
}

void Queue::lose_device_locked(const Error& error) {
  lost_ = std::make_shared<Error>(Errc::DeviceLost, error.what());
  unusable_ = true;
  abandoned_ = steps_.take_all();
  for (QueuedStep& step : abandoned_) {
    step.job->failure = lost_;
    retire_locked(step);
  }
  steps_.mark_none_started();
  notifier_->notify();
}

// Following progress

void Queue::poll() {
  Lock lock(mutex_);
  advance_locked();
}

bool Queue::has_ended(const Job& job) {
  Lock lock(mutex_);
  if (steps_.ended() < job.end) advance_locked();
  return steps_.ended() >= job.end;
}

uint64_t Queue::watch(Job& job, std::function<void()> watcher) {
  Lock lock(mutex_);
  if (steps_.ended() >= job.end) {
    watcher();
    return 0;  // no watcher has this ticket
  }
  job.watchers.emplace(++last_ticket_, std::move(watcher));
  notifier_->notify();
  return last_ticket_;
}

void Queue::unwatch(Job& job, uint64_t ticket) {
  Lock lock(mutex_);
  const auto destroyed_after_unlock = job.watchers.extract(ticket);
  lock.unlock();
}

std::optional<std::string> Queue::obstacle() {
  Lock lock(mutex_);
  advance_locked();
  return obstacle_locked();
}

std::optional<std::string> Queue::obstacle_locked() const {
  if (!steps_.any_held()) return std::nullopt;
  const QueuedStep& step = steps_[steps_.started()];
  if (step.kind == Step::Kind::Gate) return concat(step.event->name(), " to be committed");
  if (step.kind != Step::Kind::Wait) return std::nullopt;
  return concat(step.event->name(), " to reach ", step.value, " (it is at ", step.event->value(),
                ")");
}

// Errors

void Queue::mark_reported(const Job& job) {
  Lock lock(mutex_);
  unreported_.remove(job, lost_);
}

void Queue::report(const Job& job) {
  if (job.failure) {
    mark_reported(job);
    throw *job.failure;
  }
  Lock lock(mutex_);
  const Job* oldest = unreported_.oldest();
  if (oldest && oldest->end < job.end) throw *oldest->failure;
}

void Queue::throw_unreported() {
  Lock lock(mutex_);
  if (const Job* oldest = unreported_.oldest()) throw *oldest->failure;
}

Failure Queue::take_unreported() {
  Lock lock(mutex_);
  return unreported_.take(lost_);
}

}  // namespace ferrule
