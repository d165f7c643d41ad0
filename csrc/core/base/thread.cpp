#include "core/base/thread.h"

#include <signal.h>

#include <cfenv>
#include <system_error>

#include "core/base/error.h"

namespace ferrule {
namespace {

constexpr size_t kStackBytes = 8 << 20;

struct Start {
  const char* name;
  std::function<void()> body;
};

void* run_thread(void* argument) {
  const std::unique_ptr<Start> start(static_cast<Start*>(argument));
#ifdef __APPLE__
  pthread_setname_np(start->name);
#else
  pthread_setname_np(pthread_self(), start->name);
#endif
  std::fesetenv(FE_DFL_ENV);
  start->body();
  return nullptr;
}

// The lowest address of the calling thread's stack, or UINTPTR_MAX if the system does not say.
uintptr_t stack_limit() {
#ifdef __APPLE__
  const pthread_t self = pthread_self();
  return reinterpret_cast<uintptr_t>(pthread_get_stackaddr_np(self)) -
         pthread_get_stacksize_np(self);
#else
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return UINTPTR_MAX;
  void* lowest;
  size_t nbytes;
  const int status = pthread_attr_getstack(&attributes, &lowest, &nbytes);
  pthread_attr_destroy(&attributes);
  return status == 0 ? reinterpret_cast<uintptr_t>(lowest) : UINTPTR_MAX;
#endif
}

}  // namespace

bool has_large_stack() {
  thread_local const uintptr_t limit = stack_limit();
  const auto here = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  return here > limit && here - limit >= kStackBytes - kStackBytes / 8;
}

Thread::Thread(const char* name, std::function<void()> body) {
  Start* const start = new Start{name, std::move(body)};
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, fault);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  const int status = pthread_create(&handle_.emplace(), &attributes, run_thread, start);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_attr_destroy(&attributes);
  if (status == 0) return;
  delete start;
  fail(Errc::OutOfMemory, "could not start thread ", name, ": ",
       std::generic_category().message(status),
       "; close unused devices or raise the process's limits");
}

Thread::~Thread() {
  if (!handle_) return;
  if (pthread_equal(*handle_, pthread_self())) {
    pthread_detach(*handle_);
  } else {
    pthread_join(*handle_, nullptr);
  }
}

}  // namespace ferrule
