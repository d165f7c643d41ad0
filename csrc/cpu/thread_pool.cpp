#include "cpu/thread_pool.h"

#include <algorithm>

#include "core/base/spin.h"

namespace ferrule::cpu {
namespace {

using namespace std::chrono_literals;

// Several times the cost of waking a thread, so that workers stay awake between a tape's levels and
// between a model's tokens.
constexpr auto kSpinBeforeSleep = 400us;
// A chunk is this fraction of what is left of a share. So chunks shrink as the work runs out, and
// all threads finish together.
constexpr uint32_t kChunksInRest = 8;

}  // namespace

ThreadPool::ThreadPool(unsigned size) : size_(size), shares_(size) {
  try {
    for (unsigned thread = 1; thread < size; ++thread)
      workers_.emplace_back("ferrule-worker", [this, thread] { worker_loop(thread); });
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
  grain_ = std::max(grain, units / UINT32_MAX + 1);
  const uint64_t grains = (units + grain_ - 1) / grain_;
  unfinished_.store(grains, std::memory_order_relaxed);
  const auto start = [&](unsigned thread) {
    return uint32_t((grains * thread + size_ - 1) / size_);
  };
  for (unsigned thread = 0; thread < size_; ++thread)
    shares_[thread].unclaimed.store({start(thread), start(thread + 1)}, std::memory_order_release);
  const uint64_t round = ++round_;
  if (sleepers_.load()) {
    std::lock_guard lock(mutex_);
    sleepers_ = 0;
    ++wake_generation_;
    wake_.notify_all();
  }
  run_shares(0, round);
  const auto finished = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
  if (spin_until(finished, 5ms)) return;
  while (!finished()) std::this_thread::sleep_for(100us);
}

// Stops at a new round, in which the thread's own share comes first again.
void ThreadPool::run_shares(unsigned thread, uint64_t round) {
  run_share(shares_[thread], true);
  for (unsigned n = 1; n < size_ && round_.load(std::memory_order_relaxed) == round; ++n)
    run_share(shares_[thread + n < size_ ? thread + n : thread + n - size_], false);
}

void ThreadPool::run_share(Share& share, bool is_own) {
  uint64_t done = 0;
  for (Range left = share.unclaimed.load(std::memory_order_relaxed); left.first < left.end;) {
    const uint32_t chunk = std::max((left.end - left.first) / kChunksInRest, 1u);
    const Range rest =
        is_own ? Range{left.first + chunk, left.end} : Range{left.first, left.end - chunk};
    if (!share.unclaimed.compare_exchange_weak(left, rest, std::memory_order_acquire,
                                               std::memory_order_relaxed)) {
      continue;
    }
    const uint64_t first = is_own ? left.first : rest.end;
    work_->run(first * grain_, std::min((first + chunk) * grain_, units_));
    done += chunk;
    left = rest;
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::worker_loop(unsigned thread) {
  uint64_t round = 0;
  const auto has_work = [&] { return round_.load() != round; };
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
    while (spin_until(has_work, kSpinBeforeSleep)) run_shares(thread, round = round_.load());
  }
}

}  // namespace ferrule::cpu
