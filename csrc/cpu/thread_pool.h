// The threads that run kernels: whoever calls `run`, and helpers that join in when they can.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "core/base/thread.h"

namespace ferrule::cpu {

// The leader never waits for a helper to arrive, only for work that one has taken. So a helper that
// is asleep, or has no core, costs its own share and no more.
class ThreadPool {
 public:
  struct Work {
    virtual void run(uint64_t first, uint64_t end) const = 0;

   protected:
    ~Work() = default;
  };

  explicit ThreadPool(unsigned size);
  ~ThreadPool() { stop(); }

  unsigned size() const { return size_; }
  bool all_workers_asleep() const { return sleepers_.load(std::memory_order_relaxed) == size_ - 1; }
  // Runs units [0, units) in pieces of at least `grain`, and returns when all have ended.
  void run(const Work& work, uint64_t units, uint64_t grain);

 private:
  void run_chunks();
  void worker_loop();
  void stop();

  const unsigned size_;
  // Whoever lowers `unclaimed_` may read the rest: it cannot change until that piece has ended.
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
