// A condition variable that counts its notifications, so that a sleeper cannot miss one.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace ferrule {

// Wakes threads that sleep until something may have changed. Its lock is taken last of all.
class Notifier {
 public:
  // Read this before looking at the state, and give it to `wait`: no ring is then missed.
  uint64_t count() const;
  void notify();
  void wait(uint64_t seen, std::chrono::nanoseconds timeout);

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t count_ = 0;
};

}  // namespace ferrule
