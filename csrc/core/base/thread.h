// The runtime's own threads.
#pragma once

#include <pthread.h>

#include <functional>
#include <optional>

namespace ferrule {

// Unlike std::thread, it has a name, a stack that a kernel's arrays fit in, the default rounding
// mode, and it leaves Ctrl-C and timers to the program's own threads.
class Thread {
 public:
  Thread() = default;
  // Throws OutOfMemory if the system has no thread to give.
  Thread(const char* name, std::function<void()> body);
  Thread(Thread&& other) noexcept { handle_.swap(other.handle_); }
  Thread& operator=(Thread other) noexcept { return handle_.swap(other.handle_), *this; }
  // Waits for the body to return, unless it is the body that is destroying this.
  ~Thread();

 private:
  std::optional<pthread_t> handle_;
};

}  // namespace ferrule
