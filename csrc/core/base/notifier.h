// A condition variable that counts its notifications, so that a sleeper cannot miss one.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace ferrule {

// Wakes threads that sleep until something may have changed. Its lock is taken last of all.
class Bell {
 public:
  // Read this before looking at the state, and give it to `wait`: no ring is then missed.
  uint64_t rings() const;
  void ring();
  void wait(uint64_t rings, std::chrono::nanoseconds timeout);

 private:
  mutable std::mutex mutex_;
  std::condition_variable rung_;
  uint64_t rings_ = 0;
};

}  // namespace ferrule
