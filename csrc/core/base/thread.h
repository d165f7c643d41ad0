// The runtime's own threads.
#pragma once

#include <pthread.h>

#include <functional>
#include <optional>

namespace ferrule {

// Unlike std::thread, a Thread has a name, a stack large enough for a CPU kernel's arrays, and the
// default rounding mode. It blocks signals such as SIGINT, so they go to the program's own threads.
class Thread {
 public:
  Thread() = default;
  // Throws OutOfMemory if the system has no thread to give.
  Thread(const char* name, std::function<void()> body);
  Thread(Thread&& other) noexcept { handle_.swap(other.handle_); }
  Thread& operator=(Thread other) noexcept {
    handle_.swap(other.handle_);
    return *this;
  }
  // Joins the thread, or detaches it if the thread is destroying its own Thread.
  ~Thread();

 private:
  std::optional<pthread_t> handle_;
};

// Whether the calling thread has nearly as much free stack as a Thread starts with.
bool has_large_stack();

}  // namespace ferrule
