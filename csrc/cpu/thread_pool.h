// The threads that run kernels: the caller of `run`, and workers that join in when they can.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "core/base/thread.h"

namespace ferrule::cpu {

// A fork-join pool. Threads claim chunks of the work from a shared counter. `run` waits only for
// chunks that have been claimed, never for a worker to wake up, so a worker that is asleep or has
// no core holds nothing up.
//
// Only one thread may call `run`, and Work::run must not throw.
class ThreadPool {
 public:
  struct Work {
    virtual void run(uint64_t first, uint64_t end) const = 0;

   protected:
    ~Work() = default;
  };

  // `size` counts the caller of `run`. Throws OutOfMemory if a thread cannot be started.
  explicit ThreadPool(unsigned size);
  ~ThreadPool() { stop(); }

  unsigned size() const { return size_; }
  bool all_workers_asleep() const { return sleepers_.load(std::memory_order_relaxed) == size_ - 1; }
  // Runs units [0, units), and returns when all have ended. Every chunk but the last has at least
  // `grain` units.
  void run(const Work& work, uint64_t units, uint64_t grain);

 private:
  void run_chunks();
  void worker_loop();
  void stop();

  const unsigned size_;
  // A thread claims a chunk by lowering `unclaimed_`. It may then read `work_` and `units_` without
  // a lock: only the next `run` changes them, and that cannot begin until the chunk has ended.
  alignas(128) std::atomic<uint64_t> unclaimed_ = 0;
  std::atomic<uint64_t> unfinished_ = 0, grain_ = 1;
  const Work* work_ = nullptr;
  uint64_t units_ = 0;

  alignas(128) std::atomic<unsigned> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
  uint64_t wake_generation_ = 0;
  bool stopped_ = false;
  std::vector<Thread> workers_;
};

}  // namespace ferrule::cpu
