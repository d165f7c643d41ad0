// The runtime's own threads.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <system_error>
#include <thread>

#include "core/error.h"

namespace ferrule {

inline void name_this_thread(const char* name) {
#ifdef __APPLE__
  pthread_setname_np(name);
#else
  pthread_setname_np(pthread_self(), name);
#endif
}

// A thread that starts while this lives leaves Ctrl-C and timers to the program's own threads.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
};

template <class Body>
std::thread start_thread(const char* name, Body body) try {
  const SignalsBlocked blocked;
  return std::thread([name, body = std::move(body)] {
    name_this_thread(name);
    body();
  });
} catch (const std::system_error& error) {
  fail(Errc::OutOfMemory, "could not start thread ", name, ": ", error.what(),
       "; close unused devices or raise the process's limits");
}

// One turn of a spin loop.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace ferrule
