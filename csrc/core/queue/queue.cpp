#include "core/queue/queue.h"

#include <cstdio>

#include "core/queue/fault.h"

namespace ferrule {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxStagedBytes = 256 << 20;
constexpr size_t kMaxCommandsInFlight = 1 << 17;
constexpr auto kWarnAfter = 10s;

void fail_job(Job& job, const Error& error) {
  if (!job.failure) job.failure = std::make_shared<Error>(error);
}

}  // namespace

Queue::~Queue() {
  if (const Failure unseen = take_unreported()) {
    std::fprintf(stderr, "ferrule: work failed and nothing waited for it: %s\n", unseen->what());
  }
}

void Queue::start(std::weak_ptr<void> owner, std::function<void(bool idle)> sweep) {
  owner_ = std::move(owner);
  monitor_ = Thread("ferrule-queue", [self = shared_from_this(), sweep] { self->monitor(sweep); });
}

void Queue::stop() {
  Lock lock(mutex_);
  stopped_ = true;
  const Thread joined_on_return = std::move(monitor_);
  lock.unlock();
  notifier_->notify();
}

void Queue::refuse() const {
  if (closed_) fail(Errc::State, "the device is closed; open a new fr.Device");
  throw *lost_;
}

// Moving along

JobRef Queue::submit(std::span<Step> steps) {
  const auto job = std::make_shared<Job>();
  Lock lock(mutex_);
  check_usable();
  if (!busy_owner_) busy_owner_ = owner_.lock();
  job->end = end_position() + steps.size();
  ++jobs_;
  for (Step& step : steps) {
    staged_bytes_ += step.staged_bytes;
    commands_ += step.commands;
    entries_.push_back({std::move(step), job});
  }
  while (start_next()) {
  }
  // After the start, so that the device works while the host tidies up.
  pump();
  if (std::exchange(monitor_asleep_, false) || started_ < end_position()) notifier_->notify();
  return job;
}

void Queue::pump() {
  do {
    retire_ended();
  } while (start_next());
  if (entries_.empty()) busy_owner_.reset();  // never the last: the caller has one too
}

bool Queue::Guard::holds_up(const Entry& entry, uint64_t position) const {
  return position >= from && conflicts(entry.work.batch.get(), span, writes);
}

bool Queue::may_start_work(const Entry& entry, uint64_t position) const {
  return submitted_serial_ - ended_serial_ < kMaxInFlight &&
         std::ranges::none_of(guards_, [&](const Guard& g) { return g.holds_up(entry, position); });
}

bool Queue::start_next() {
  if (started_ == end_position()) return false;
  Entry& entry = entries_[started_ - ended_];
  Job& job = *entry.job;
  const bool is_wait = entry.kind == Step::Kind::Wait;
  if (job.skips || (entry.kind == Step::Kind::Gate && closed_)) {
    // It only takes its turn.
  } else if (is_wait || entry.kind == Step::Kind::Gate) {
    Event::Status status = entry.event->poll(entry.value, notifier_);
    if (!status.settled() && closed_ && started_ == ended_) {
      status.failure = std::make_shared<Error>(
          Errc::State, concat("the device was closed while this work waited for ",
                              *obstacle_locked(), "; signal the event before closing"));
    }
    if (!status.settled()) return false;
    if (status.failure) fail_job(job, *status.failure);
    job.skips = !status.reached;
  } else if (entry.work.batch && !entry.work.batch->commands.empty()) {
    if (!may_start_work(entry, started_)) return false;
    try {
      if (entry.profile) entry.timings.resize(entry.work.batch->commands.size());
      if (entry.profile) entry.work.timings = entry.timings.data();
      backend_->submit(entry.work, submitted_serial_ + 1);
      ++submitted_serial_;
      entry.submitted = true;
    } catch (const Error& error) {
      if (error.code() == Errc::DeviceLost) return lose(error), false;
      fail_job(job, error);
      job.skips = true;
    } catch (const std::bad_alloc&) {
      fail_job(job, {Errc::OutOfMemory, "the host ran out of memory while it submitted the work"});
      job.skips = true;
    }
  }
  entry.serial = submitted_serial_;
  ++started_;
  if (entry.kind == Step::Kind::Signal || !job.watchers.empty()) notifier_->notify();
  return true;
}

void Queue::retire_ended() {
  try {
    for (uint64_t known = ended_serial_; ended_ < started_; entries_.pop_front()) {
      Entry& entry = entries_.front();
      if (entry.serial > known) known = backend_->wait(entry.serial, 0ns);
      if (entry.serial > known) return;
      if (entry.submitted) {
        try {
          if (const auto fault = backend_->finish(entry.serial)) {
            fail_job(*entry.job, describe_fault(*fault, *entry.work.batch));
          }
          if (entry.profile) entry.profile->add(*entry.work.batch, entry.timings);
        } catch (const Error& error) {
          if (error.code() == Errc::DeviceLost) throw;
          fail_job(*entry.job, error);
        }
      }
      ended_serial_ = entry.serial;
      entry.work = {};  // a waiter that wakes finds the memory back in the pool
      retire(entry);
    }
  } catch (const Error& error) {
    lose(error);
  }
}

void Queue::retire(Entry& entry) {
  Job& job = *entry.job;
  staged_bytes_ -= entry.staged_bytes;
  commands_ -= entry.commands;
  if (entry.kind == Step::Kind::Signal) {
    job.failure ? entry.event->fail(job.failure) : entry.event->signal(entry.value);
  }
  if (++ended_ != job.end) return;
  --jobs_;
  if (job.failure) unreported_.add(entry.job);
  for (const auto& [_, watcher] : std::exchange(job.watchers, {})) watcher();
}

void Queue::lose(const Error& error) {
  lost_ = std::make_shared<Error>(Errc::DeviceLost, error.what());
  unusable_ = true;
  abandoned_ = std::exchange(entries_, {});
  for (Entry& entry : abandoned_) {
    entry.job->failure = lost_;
    retire(entry);
  }
  started_ = ended_;
  notifier_->notify();
}

// The serial whose end somebody is relying on the monitor to notice, or 0.
uint64_t Queue::urgent_serial() const {
  if (started_ == ended_) return 0;
  if (submitted_serial_ - ended_serial_ >= kMaxInFlight && started_ < end_position()) {
    return entries_.front().serial;
  }
  for (uint64_t position = ended_; position < started_; ++position) {
    const Entry& entry = entries_[position - ended_];
    const bool watched = entry.job->end == position + 1 && !entry.job->watchers.empty();
    if (watched || entry.kind == Step::Kind::Signal) return entry.serial;
  }
  return 0;
}

void Queue::nap(uint64_t serial, uint64_t notified, std::chrono::nanoseconds longest) {
  if (serial == 0) return notifier_->wait(notified, longest);
  try {
    backend_->wait(serial, longest);
  } catch (const Error&) {
    // The next pump meets the same error, after whatever ended well before it.
  }
}

void Queue::monitor(const std::function<void(bool idle)>& sweep) {
  for (uint64_t seen = 0;;) {
    const uint64_t notified = notifier_->count();
    Lock lock(mutex_);
    if (stopped_) return;
    std::shared_ptr<void> owner = busy_owner_;
    pump();
    const uint64_t serial = urgent_serial();
    // It stays up for one more round after a submission, so that a busy caller never has to wake
    // it.
    const bool idle = started_ == ended_,
               asleep = idle && std::exchange(seen, started_) == started_;
    monitor_asleep_ = asleep;
    lock.unlock();
    owner.reset();
    if (sweep_timer_->take_due()) sweep(idle);
    nap(serial, notified, sweep_timer_->shorten(serial ? 5ms : asleep ? 24h : Waiter::kSlice));
  }
}

// Waiting

std::optional<std::string> Queue::obstacle_locked() const {
  if (started_ == end_position()) return std::nullopt;
  const Entry& head = entries_[started_ - ended_];
  if (head.kind == Step::Kind::Gate) return concat(head.event->name(), " to be committed");
  if (head.kind != Step::Kind::Wait) return std::nullopt;
  return concat(head.event->name(), " to reach ", head.value, " (it is at ", head.event->value(),
                ")");
}

std::optional<std::string> Queue::obstacle() {
  Lock lock(mutex_);
  pump();
  return obstacle_locked();
}

void Queue::check_may_wait(Waiter& waiter) const {
  waiter.check_may_wait();
  check_not_interrupting();
}

// A signal handler runs inside the wait that it interrupts, which cannot go on until it returns.
void Queue::check_not_interrupting() const {
  const auto is_interrupted = [&](const Guard& guard) {
    return guard.thread == std::this_thread::get_id() && guard.holds_up(entries_.front(), ended_);
  };
  if (entries_.empty() || std::ranges::none_of(guards_, is_interrupted)) return;
  fail(Errc::State,
       "this wait is in a signal handler that interrupted a read, and the work that it waits for "
       "overwrites those bytes; raise from the handler or set a flag there, and wait afterwards");
}

template <class Done, class Serial>
bool Queue::wait_until(Waiter& waiter, Done done, Serial serial_to_sleep_on) {
  constexpr auto kNever = Waiter::Clock::time_point::max();
  auto held_since = kNever;
  for (bool warned = false;;) {
    const uint64_t notified = notifier_->count();
    Lock lock(mutex_);
    pump();
    if (done()) return true;
    const uint64_t serial = serial_to_sleep_on();
    const auto obstacle = serial || warned ? std::nullopt : obstacle_locked();
    lock.unlock();
    if (!obstacle) {
      held_since = kNever;
    } else if (held_since == kNever) {
      held_since = Waiter::Clock::now();
    } else if (Waiter::Clock::now() - held_since >= kWarnAfter) {
      warned = true;
      waiter.warn(concat("this wait has been stuck for ten seconds behind work that waits for ",
                         *obstacle));
    }
    if (!waiter.sleep([&](auto longest) { nap(serial, notified, longest); })) return false;
  }
}

bool Queue::wait_for_position(uint64_t position, Waiter& waiter) {
  return wait_until(
      waiter, [&] { return ended_ >= position; },
      [&]() -> uint64_t {
        check_may_wait(waiter);
        if (position <= started_) return entries_[position - 1 - ended_].serial;
        return started_ > ended_ ? entries_.front().serial : 0;
      });
}

bool Queue::wait(const Job& job, Waiter& waiter) { return wait_for_position(job.end, waiter); }

bool Queue::wait(Event& event, uint64_t value, Waiter& waiter) {
  Event::Status status;
  const auto settled = [&] { return (status = event.poll(value, notifier_)).settled(); };
  wait_until(waiter, settled, [&] { return check_may_wait(waiter), uint64_t{0}; });
  if (status.failure) throw *status.failure;
  return status.reached;
}

bool Queue::wait_while_open(Event& event, uint64_t value, Waiter& waiter) {
  const auto over = [&] {
    return event.poll(value, notifier_).settled() || (closed_ && entries_.empty());
  };
  return wait_until(waiter, over, [&] { return check_may_wait(waiter), uint64_t{0}; });
}

bool Queue::wait_for_all(Waiter& waiter) {
  Lock lock(mutex_);
  const uint64_t position = end_position();
  lock.unlock();
  return wait_for_position(position, waiter);
}

void Queue::wait_for_running(Waiter& waiter) {
  Lock lock(mutex_);
  const uint64_t position = started_, serial = submitted_serial_;
  lock.unlock();
  wait_until(waiter, [&] { return ended_ >= position; }, [&] { return serial; });
}

void Queue::wait_for_writers_to_start(const Span& span, Waiter& waiter) {
  Lock lock(mutex_);
  const uint64_t position = after_last_conflict(span, false);
  lock.unlock();
  wait_for_start(position, waiter);
}

void Queue::wait_for_start(uint64_t position, Waiter& waiter) {
  wait_until(
      waiter, [&] { return started_ >= position; },
      [&] { return check_may_wait(waiter), started_ > ended_ ? entries_.front().serial : 0; });
}

void Queue::make_room(Waiter& waiter) {
  const auto has_room = [&] {
    const bool full = jobs_ >= kMaxInFlight || staged_bytes_ >= kMaxStagedBytes ||
                      commands_ >= kMaxCommandsInFlight;
    return !full || started_ == ended_;
  };
  if (Lock lock(mutex_); has_room()) return;
  wait_until(waiter, has_room, [&] { return entries_.front().serial; });
}

void Queue::poll() {
  Lock lock(mutex_);
  pump();
}

bool Queue::has_ended(const Job& job) {
  Lock lock(mutex_);
  if (ended_ < job.end) pump();
  return ended_ >= job.end;
}

uint64_t Queue::watch(Job& job, std::function<void()> watcher) {
  Lock lock(mutex_);
  if (ended_ >= job.end) return watcher(), 0;
  job.watchers.emplace(++last_ticket_, std::move(watcher));
  notifier_->notify();
  return last_ticket_;
}

void Queue::unwatch(Job& job, uint64_t ticket) {
  Lock lock(mutex_);
  const auto destroyed_on_return = job.watchers.extract(ticket);
  lock.unlock();
}

bool Queue::close(Waiter& waiter) {
  {
    Lock lock(mutex_);
    pump();
    if (!entries_.empty()) waiter.check_may_wait();  // a refusal leaves it open
    unusable_ = closed_ = true;  // `closed_` first, since `refuse` takes no lock
  }
  notifier_->notify();
  return wait_for_all(waiter);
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
  if (const Job* first = unreported_.first(); first && first->end < job.end) throw *first->failure;
}

void Queue::throw_unreported() {
  Lock lock(mutex_);
  if (const Job* first = unreported_.first()) throw *first->failure;
}

Failure Queue::take_unreported() {
  Lock lock(mutex_);
  return unreported_.take(lost_);
}

// Host access

uint64_t Queue::after_last_conflict(const Span& span, bool host_writes) {
  const auto batch_at = [&](uint64_t at) { return entries_[at - ended_].work.batch.get(); };
  return uses_.after_last_conflict(span, host_writes, {ended_, end_position(), batch_at});
}

Queue::HostAccess::HostAccess(Queue& queue, const Span& span, bool writes) : queue_(queue) {
  Lock lock(queue.mutex_);
  queue.pump();
  first_ = queue.entries_.empty() && queue.guards_.empty();
  after_writers_ = writes ? 0 : queue.after_last_conflict(span, false);
  guard_ = queue.guards_.insert(queue.guards_.end(), {span, writes, queue.end_position()});
}

Queue::HostAccess::~HostAccess() {
  Lock lock(queue_.mutex_);
  queue_.guards_.erase(guard_);
  if (queue_.started_ < queue_.end_position() || !queue_.guards_.empty())
    queue_.notifier_->notify();
}

void Queue::HostAccess::wait_for_writers(Waiter& waiter) {
  queue_.wait_for_position(after_writers_, waiter);
  const auto no_earlier_host_write = [&] {
    return std::none_of(queue_.guards_.begin(), guard_, [&](const Guard& other) {
      return other.writes && other.span.overlaps(guard_->span);
    });
  };
  queue_.wait_until(waiter, no_earlier_host_write, [] { return uint64_t{0}; });
}

// No reader that this waits for depends on a callback, so a callback may wait here too.
void Queue::HostAccess::wait_for_readers(Waiter& waiter) {
  Queue& queue = queue_;
  Lock lock(queue.mutex_);
  const uint64_t position = std::min(queue.after_last_conflict(guard_->span, true), guard_->from);
  lock.unlock();
  const auto done = [&] {
    if (queue.ended_ >= position) return true;
    return queue.started_ == queue.ended_ && queue.obstacle_locked().has_value();
  };
  queue.wait_until(waiter, done, [&] {
    queue.check_not_interrupting();
    return queue.started_ > queue.ended_ ? queue.entries_.front().serial : 0;
  });
}

}  // namespace ferrule
