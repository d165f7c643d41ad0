// Living with the interpreter: its lock, its signals, its exceptions and its exit.
//
// The core is called with the lock held, and gives it up only to sleep or do something slow. No
// thread of the core ever takes it: what must run in Python is posted to a thread of Python's.
#pragma once

#include <nanobind/nanobind.h>

#include "core/base/error.h"
#include "core/base/waiter.h"

namespace ferrule::python {

namespace nb = nanobind;
using namespace nb::literals;

// Calls the function of this name in ferrule._hooks.
nb::object call_hook(const char* name, nb::handle first = {}, nb::handle second = {});
nb::object call(nb::handle function, nb::handle first = {}, nb::handle second = {});

nb::object to_exception(const Error& error);
[[noreturn]] void raise(nb::handle exception);
[[noreturn]] void refuse_type(const char* what, const char* expected, nb::handle given);

class PythonWaiter final : public Waiter {
 public:
  PythonWaiter() = default;
  // None, or seconds.
  explicit PythonWaiter(nb::handle timeout);
  ~PythonWaiter() override;

  void unlocked(const std::function<void()>& slow) override;
  void check_interrupt() override;
  void check_may_wait() override;
  void warn(const std::string& message) override;
};

// Something to run once, with the lock held. Any thread may post one.
struct Errand {
  void (*run)(void* argument);
  void* argument;
};

// Each has a thread that runs its errands in order.
enum class Lane {
  Callbacks,  // the user's code, which may take any time; and releases
  Wakes,      // errands that never block, and must not wait for a callback
};

// Starts the lane's thread, which `post` needs, unless it runs already.
void expect_errands(Lane lane = Lane::Callbacks);
void post(Lane lane, Errand errand);
// Blocks while many callbacks wait their turn, but not behind one that is stuck.
void make_room_for_callback(Waiter& waiter);
bool on_callback_thread();
// Whether the interpreter is exiting, and has closed the devices for that.
bool is_exiting();

// Shares something that must be released with the lock held. Its last owner only posts `release`.
std::shared_ptr<void> released_later(Errand release);
std::shared_ptr<void> released_later(nb::object object);
// Runs the posted releases on this thread, so that what a call let go is gone when it returns.
void run_releases() noexcept;

// The first member of a Python object that may be the last user of imported memory.
struct RunsReleases {
  ~RunsReleases() { run_releases(); }
};

void bind_interpreter(nb::module_& module);

}  // namespace ferrule::python
