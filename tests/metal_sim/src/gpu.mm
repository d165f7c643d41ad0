#include "gpu.h"

#include <algorithm>
#include <optional>

namespace sim {
namespace {

using namespace std::chrono_literals;

constexpr MTLStages kStages[] = {MTLStageDispatch, MTLStageBlit};

// A virtual time for each stage.
struct Times {
  double latest(MTLStages stages) const {
    double time = 0;
    for (size_t n = 0; n < std::size(kStages); ++n) {
      if (stages & kStages[n]) time = std::max(time, of[n]);
    }
    return time;
  }
  void raise(MTLStages stages, double time) {
    for (size_t n = 0; n < std::size(kStages); ++n) {
      if (stages & kStages[n]) of[n] = std::max(of[n], time);
    }
  }

  double of[std::size(kStages)] = {};
};

// Gives each command a random virtual time, later than that of everything it must follow. Running
// in order of time can produce every order that the barriers allow, and no other order.
class Schedule {
 public:
  explicit Schedule(Random& random) : random_(random) {}

  // Returns the virtual time of the last command of `pass`.
  double add(const Pass& pass, Commit& commit) {
    const Times earlier_passes = queue_;
    Times this_pass, gates;
    double execution = 0;
    for (const auto& item : pass) {
      if (const auto* barrier = std::get_if<Barrier>(&item)) {
        using enum Barrier::Scope;
        const double behind =
            (barrier->scope == Queue ? earlier_passes : this_pass).latest(barrier->after);
        if (barrier->scope == UpdateFence)
          fences_[barrier->fence] = std::max(behind, gates.latest(barrier->after));
        gates.raise(barrier->before,
                    barrier->scope == WaitFence ? fences_[barrier->fence] : behind);
        continue;
      }
      const Command& command = std::get<Command>(item);
      if (command.in_execution == Command::First) execution = 0;
      const double ready = command.in_execution == Command::Waits ? execution : 0;
      const double time = std::max(ready, gates.latest(command.stage)) + delay();
      execution = std::max(execution, time);
      this_pass.raise(command.stage, time);
      queue_.raise(command.stage, time);
      at(time, [this, &command, &commit] { execute(command, commit); });
    }
    return std::max(this_pass.latest(~MTLStages{0}), gates.latest(~MTLStages{0}));
  }

  // Steps with equal times run in the order in which they were added.
  void at(double time, std::function<void()> step) { steps_.emplace(time, std::move(step)); }
  double end() const { return queue_.latest(~MTLStages{0}); }

  void run() {
    for (const auto& [time, step] : steps_) step();
  }

 private:
  // One delay in eight is long, so that a whole chain of later commands can overtake the command.
  double delay() {
    const double share = std::uniform_real_distribution(0.01, 1.0)(random_);
    return random_() % 8 ? share : share * 100;
  }

  void execute(const Command& command, Commit& commit) {
    if (commit.outcome.code) return;
    try {
      command.run(random_);
    } catch (const PageFault& fault) {
      commit.outcome.code = commit.recordings[0]->is_classic
                                ? NSInteger{MTLCommandBufferErrorPageFault}
                                : NSInteger{MTL4CommandQueueErrorInternal};
      commit.outcome.description = text("page fault in ", fault.kernel, " at ", fault.address);
    }
  }

  Random& random_;
  Times queue_;
  std::map<const Resource*, double> fences_;
  std::multimap<double, std::function<void()>> steps_;
};

void count_in_flight(const Commit& commit, int change) {
  for (const auto& recording : commit.recordings) {
    for (const ResourceRef& resource : recording->resources) resource->in_flight += change;
  }
}

double now_in_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The stand-in has no caches that could hold one page under two addresses, so it tests the rule.
void check_aliases(const Recording& recording) {
  if (recording.flushes_aliases) return;
  std::map<const std::byte*, const Storage*> by_start;
  for (const auto* used : {&recording.resources, &recording.reached}) {
    for (const ResourceRef& resource : *used) {
      const auto* storage = dynamic_cast<const Storage*>(resource.get());
      if (!storage) continue;
      require(by_start.emplace(storage->host, storage).first->second == storage,
              "two buffers share a page, and a barrier does not flush aliases");
    }
  }
  const std::byte* end = nullptr;
  for (const auto& [start, storage] : by_start) {
    require(start >= end, "two buffers share a page, and a barrier does not flush aliases");
    end = start + storage->length;
  }
}

void count_products(Commit& commit) {
  long products = 0;
  for (const auto& recording : commit.recordings) products += recording->products;
  controls.products += products;
  controls.most_products = std::max(controls.most_products.load(), products);
  if (commit.outcome.code || !controls.watchdog || products <= controls.watchdog) return;
  commit.outcome.code = commit.recordings[0]->is_classic ? NSInteger{MTLCommandBufferErrorTimeout}
                                                         : NSInteger{MTL4CommandQueueErrorTimeout};
  commit.outcome.description = text("the watchdog ended ", products, " multiply-adds");
}

}  // namespace

void Event::signal(uint64_t to) {
  const std::lock_guard lock(mutex);
  value = std::max(value.load(), to);
  raised.notify_all();
}

bool Event::wait(uint64_t until, std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex);
  return raised.wait_for(lock, timeout, [&] { return value >= until; });
}

Gpu::Gpu()
    : random_(static_cast<uint64_t>(controls.seed)),
      worker_(&Gpu::work, this),
      reporter_(&Gpu::deliver_feedback, this) {}

Gpu::~Gpu() {
  {
    const std::lock_guard lock(mutex_);
    require(unfinished_ == 0, "a queue was released while it has committed work");
    closing_ = true;
  }
  changed_.notify_all();
  worker_.join();
  reporter_.join();
}

void Gpu::enqueue(Operation operation) {
  const std::lock_guard lock(mutex_);
  if (auto* commit = std::get_if<Commit>(&operation)) {
    if (countdown_expires(controls.fail_commit)) {
      commit->outcome = {controls.failure_code, "injected fault"};
    }
    ++controls.commits;
    count_in_flight(*commit, +1);
    ++unfinished_;
  }
  pending_.push_back(std::move(operation));
  if (pending_.size() == 1) changed_.notify_all();
}

void Gpu::work() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return closing_ || !pending_.empty(); });
    if (pending_.empty()) return;
    // Sleep, so that the host gets ahead and several commits are shuffled together.
    lock.unlock();
    do {
      std::this_thread::sleep_for(100us);
    } while (controls.hold);
    lock.lock();
    std::deque<Operation> window = std::exchange(pending_, {});
    lock.unlock();
    run(window);
    lock.lock();
  }
}

void Gpu::run(std::deque<Operation>& window) {
  std::optional<Schedule> schedule(random_);
  for (Operation& operation : window) {
    if (auto* commit = std::get_if<Commit>(&operation)) {
      commit->outcome.began = now_in_seconds();
      double end = 0;
      for (const auto& recording : commit->recordings) {
        for (const Pass& pass : recording->passes) {
          end = std::max(end, schedule->add(pass, *commit));
        }
      }
      schedule->at(end, [this, commit] { retire(*commit); });
    } else if (auto* signal = std::get_if<Signal>(&operation)) {
      // A signal follows all earlier work, but later work need not wait for it.
      schedule->at(schedule->end(), [this, signal] {
        if (!failed_ || controls.signal_after_failure) signal->event->signal(signal->value);
      });
    } else {
      schedule->run();
      schedule.emplace(random_);
      const Wait& wait = std::get<Wait>(operation);
      require(wait.event->wait(wait.value, 60s), "a queue has waited a minute for an event");
    }
  }
  schedule->run();
}

void Gpu::retire(Commit& commit) {
  commit.outcome.ended = now_in_seconds();
  for (const auto& recording : commit.recordings) check_aliases(*recording);
  count_products(commit);
  failed_ |= commit.outcome.code != 0;
  count_in_flight(commit, -1);
  // Random jitter lets feedback arrive before the event's signal, after it, or even after a later
  // commit's feedback.
  const auto jitter = random_() % 4 ? 0 : static_cast<long>(random_() % 300);
  const auto due = Clock::now() + std::chrono::microseconds(controls.feedback_delay_us + jitter);
  const std::lock_guard lock(mutex_);
  --unfinished_;
  feedback_.emplace(due, [report = std::exchange(commit.report, {}), outcome = commit.outcome] {
    report(outcome);
  });
  changed_.notify_all();
}

void Gpu::deliver_feedback() {
  std::unique_lock lock(mutex_);
  while (!closing_ || !feedback_.empty()) {
    if (feedback_.empty()) {
      changed_.wait(lock);
    } else if (const auto due = feedback_.begin()->first; Clock::now() < due) {
      changed_.wait_until(lock, due);
    } else {
      auto report = std::move(feedback_.extract(feedback_.begin()).mapped());
      lock.unlock();
      void* pool = objc_autoreleasePoolPush();
      std::exchange(report, {})();
      objc_autoreleasePoolPop(pool);
      lock.lock();
    }
  }
}

}  // namespace sim
