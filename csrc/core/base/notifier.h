// A condition variable that counts its notifications, so that a sleeper cannot miss one.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace ferrule {

// Wakes threads that sleep until some state may have changed. It takes no other lock while it holds
// its own, so `count` and `notify` may be called with any lock held.
class Notifier {
 public:
  // Read the count before checking the state, and pass it to `wait`. A notification between the
  // check and the wait is then not lost.
  uint64_t count() const;
  void notify();
  void wait(uint64_t seen, std::chrono::nanoseconds timeout);

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t count_ = 0;
};

}  // namespace ferrule
