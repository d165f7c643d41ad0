// A thread for driver calls that may block.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "core/base/thread.h"

namespace ferrule::cuda {

// Thread-safe. It runs tasks in the order posted, and its destructor waits for all of them. Tasks
// must not throw. An empty task stops the thread.
class Worker {
 public:
  explicit Worker(const char* name) : thread_(name, [this] { serve(); }) {}
  ~Worker() { post(nullptr); }

  void post(std::function<void()> task) {
    std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    changed_.notify_all();
  }

  // Blocks until every task posted so far has run.
  void drain() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&, posted = done_ + tasks_.size()] { return done_ >= posted; });
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return !tasks_.empty(); });
      const std::function<void()>& task = tasks_.front();
      if (!task) return;
      lock.unlock();
      task();
      lock.lock();
      tasks_.pop_front();
      ++done_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;  // the running task stays at the front
  uint64_t done_ = 0;
  Thread thread_;
};

}  // namespace ferrule::cuda
