// The threads that run kernels: the caller of `run`, and workers that join in when they can.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "core/base/thread.h"

namespace ferrule::cpu {

// A fork-join pool. Each thread has a share of the work, which it runs in order, so that it reads
// memory in one stream. It then steals from the ends of the other shares. `run` waits only for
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
  // The grains of a share that no thread has claimed.
  struct alignas(8) Range {
    uint32_t first, end;
  };
  struct alignas(128) Share {
    std::atomic<Range> unclaimed;
  };

  void run_shares(unsigned thread, uint64_t round);
  void run_share(Share& share, bool is_own);
  void worker_loop(unsigned thread);
  void stop();

  const unsigned size_;
  std::vector<Share> shares_;
  alignas(128) std::atomic<uint64_t> round_ = 0;  // counts the calls of `run`
  // A thread that has claimed a chunk may read these without a lock: only the next `run` changes
  // them, and that cannot begin until the chunk has ended.
  const Work* work_ = nullptr;
  uint64_t units_ = 0, grain_ = 1;
  alignas(128) std::atomic<uint64_t> unfinished_ = 0;  // grains

  alignas(128) std::atomic<unsigned> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
  uint64_t wake_generation_ = 0;
  bool stopped_ = false;
  std::vector<Thread> workers_;
};

}  // namespace ferrule::cpu
