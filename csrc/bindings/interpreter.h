// What the bindings need of CPython: the GIL, signals, exceptions and interpreter shutdown.
//
// Python calls the core with the GIL held, and the core releases it only to sleep or to do
// something slow. The core's own threads never take the GIL. When they need Python code to run,
// they post a Task to a Python daemon thread.
#pragma once

#include <nanobind/nanobind.h>

#include "core/base/error.h"
#include "core/base/waiter.h"

namespace ferrule::python {

namespace nb = nanobind;
using namespace nb::literals;

// Calls Python code. Use this and not nanobind's operator(), through which a daemon thread can
// abort the process during interpreter shutdown: see interpreter.cpp.
nb::object call(nb::handle function, nb::handle first = {}, nb::handle second = {});
// Calls the function of this name in ferrule._hooks.
nb::object call_hook(const char* name, nb::handle first = {}, nb::handle second = {});

nb::object to_exception(const Error& error);
[[noreturn]] void raise(nb::handle exception);
// Raises TypeError("`what` must be `expected`, not <the type of `given`>").
[[noreturn]] void refuse_type(const char* what, const char* expected, nb::handle given);

// Releases the GIL while the core blocks, and checks for Ctrl-C between sleeps.
class PythonWaiter final : public Waiter {
 public:
  PythonWaiter() = default;
  // `timeout` is in seconds, or None for no limit.
  explicit PythonWaiter(nb::handle timeout);
  // Only reads an outcome, so a completion callback may use it too. A plain Waiter would not do:
  // it keeps the GIL, which a thread that is writing a printout needs.
  struct NoWait {};
  explicit PythonWaiter(NoWait) : Waiter(Clock::duration::zero()), only_polls_(true) {}
  ~PythonWaiter() override;

  void unlocked(const std::function<void()>& slow) override;
  void check_interrupt() override;
  void check_may_wait() override;
  void warn(const std::string& message) override;

 private:
  const bool only_polls_ = false;
};

// A function to run once, with the GIL held. It must not throw.
struct Task {
  void (*run)(void* argument);
  void* argument;
};

// The two Python daemon threads that run tasks, each in the order in which they were posted.
enum class TaskThread {
  Callbacks,  // runs the user's completion callbacks, which may be slow, and pending releases
  Wakes,      // wakes coroutines that await work, so that a slow callback does not delay them
};

// Starts the thread unless it is running already. Needs the GIL, and must come before `post`.
void ensure_started(TaskThread thread);
// Any thread may call this, with or without the GIL.
void post(TaskThread thread, Task task);
// Back-pressure: blocks while the callback thread's queue is full, unless that could deadlock.
void make_room_for_callback(Waiter& waiter);
bool on_callback_thread();
// Whether ferrule's atexit handler, which closes every device, has begun.
bool is_exiting();

// A shared_ptr for a resource that must be freed with the GIL held, such as a Python object or a
// DLPack producer's tensor. Any thread may drop the last copy, which only adds the `release` task
// to the pending releases. The callback thread runs those, unless `run_releases` does so first.
std::shared_ptr<void> released_later(Task release);
std::shared_ptr<void> released_later(nb::object object);
// Runs the pending releases on this thread, which holds the GIL. A binding calls this so that the
// memory that it dropped has been freed by the time it returns.
void run_releases() noexcept;
// Drops `owner` without waking the callback thread, which costs more than an import does. The
// caller must call `run_releases` next.
void drop_before_releases(std::shared_ptr<const void> owner) noexcept;

// The first base of a bound class whose members may hold the last reference to imported memory.
// A base is destroyed after the members, so this runs the releases that destroying them added.
struct RunsReleases {
  ~RunsReleases() { run_releases(); }
};

void bind_interpreter(nb::module_& module);

}  // namespace ferrule::python
