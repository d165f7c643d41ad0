// Waiting without sleeping, for what is expected within microseconds.
#pragma once

#include <chrono>
#include <thread>

namespace ferrule {

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Spins until `ready()`, or returns false after `longest`. It yields every few microseconds, since
// the thread that it waits for may need this same core.
template <class Ready>
bool spin_until(Ready ready, std::chrono::nanoseconds longest) {
  using Clock = std::chrono::steady_clock;
  for (Clock::time_point deadline;; std::this_thread::yield()) {
    for (int turn = 0; turn < 128; ++turn) {
      if (ready()) return true;
      relax();
    }
    const Clock::time_point now = Clock::now();
    if (deadline == Clock::time_point()) deadline = now + longest;
    if (now >= deadline) return false;
  }
}

}  // namespace ferrule
