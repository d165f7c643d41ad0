#include "cpu/thread_pool.h"

#include <algorithm>

#include "core/base/spin.h"

namespace ferrule::cpu {
namespace {

using namespace std::chrono_literals;

// Several times the cost of waking a thread, so that workers stay awake between a tape's levels and
// between a model's tokens.
constexpr auto kSpinBeforeSleep = 400us;

}  // namespace

ThreadPool::ThreadPool(unsigned size) : size_(size) {
  try {
    while (workers_.size() + 1 < size)
      workers_.emplace_back("ferrule-worker", [this] { worker_loop(); });
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadPool::stop() {
  std::lock_guard lock(mutex_);
  stopped_ = true;
  wake_.notify_all();
}

void ThreadPool::run(const Work& work, uint64_t units, uint64_t grain) {
  work_ = &work;
  units_ = units;
  grain_.store(grain, std::memory_order_relaxed);
  unfinished_.store(units, std::memory_order_relaxed);
  unclaimed_.store(units);
  if (sleepers_.load()) {
    std::lock_guard lock(mutex_);
    sleepers_ = 0;
    ++wake_generation_;
    wake_.notify_all();
  }
  run_chunks();
  const auto finished = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
  if (spin_until(finished, 5ms)) return;
  while (!finished()) std::this_thread::sleep_for(100us);
}

// Guided scheduling: chunks shrink as the work runs out, so that all threads finish together.
void ThreadPool::run_chunks() {
  uint64_t left = unclaimed_.load(std::memory_order_relaxed), done = 0;
  while (left) {
    const uint64_t share = left / (size_ + size_ / 2);
    const uint64_t chunk = std::min(left, std::max(share, grain_.load(std::memory_order_relaxed)));
    if (!unclaimed_.compare_exchange_weak(left, left - chunk, std::memory_order_acquire,
                                          std::memory_order_relaxed)) {
      continue;
    }
    work_->run(units_ - left, units_ - left + chunk);
    done += chunk;
    left = unclaimed_.load(std::memory_order_relaxed);
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::worker_loop() {
  const auto has_work = [&] { return unclaimed_.load() != 0; };
  for (;;) {
    {
      std::unique_lock lock(mutex_);
      // Count this thread as asleep before checking for work, so that `run` cannot miss waking it.
      ++sleepers_;
      if (has_work()) {
        --sleepers_;
      } else {
        wake_.wait(lock,
                   [&, seen = wake_generation_] { return stopped_ || wake_generation_ != seen; });
      }
      if (stopped_) return;
    }
    while (spin_until(has_work, kSpinBeforeSleep)) run_chunks();
  }
}

}  // namespace ferrule::cpu
