#include "bindings/interpreter.h"

#include <unistd.h>

#include <cmath>
#include <deque>

#include "bindings/printing.h"
#include "core/api/device.h"

namespace ferrule::python {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxWaitingCallbacks = 1024;
// A callback that has run for this long may be waiting for the thread that submits. To avoid a
// deadlock, back-pressure then lets the submitting thread go on.
constexpr auto kStuckAfter = 1s;

// Daemon threads during interpreter shutdown
//
// Once CPython is finalizing, it kills any other thread that tries to take the GIL by calling
// pthread_exit. glibc implements that by unwinding the stack as if for an exception. Unwinding C++
// frames runs destructors without the GIL, and aborts the process at a `noexcept` function or at
// nanobind's `catch (...)`. So we stop the unwinding and block the thread until the process ends,
// as CPython itself does from 3.14 on.

[[noreturn]] void block_forever() {
  while (true) pause();
}

// Runs `may_take_gil`, which must not throw, and blocks the thread if pthread_exit unwinds it.
// A `catch (...)` would not do: libstdc++ aborts if it catches pthread_exit's unwinding while
// another exception is being handled, and we call Python from exception handlers.
template <class Function>
void with_shutdown_guard(Function may_take_gil) {
  struct Guard {
    bool returned = false;
    ~Guard() {
      if (!returned) block_forever();
    }
  } guard;
  may_take_gil();
  guard.returned = true;
}

// Any destructor that drops a Python object may run Python code, with no guard around it. There
// the unwinding hits the destructor's `noexcept` and calls std::terminate, with no C++ exception.
// This installs a handler that blocks the thread in that case, and otherwise calls the previous
// handler. It is process-wide, so it is installed only at exit, by the thread that will finalize.
void install_shutdown_terminate_handler() {
  static const pthread_t finalizing_thread = pthread_self();
  static const std::terminate_handler previous = std::set_terminate([] {
    const bool is_other_thread = !pthread_equal(pthread_self(), finalizing_thread);
    if (is_other_thread && !std::current_exception()) block_forever();
    previous();
  });
}

// Task threads

struct TaskQueue {
  std::deque<Task> tasks;
  Notifier notifier;        // wakes the queue's thread
  bool has_thread = false;  // guarded by the GIL
};

struct TaskQueues {
  TaskQueue& of(TaskThread thread) { return thread == TaskThread::Wakes ? wakes : callbacks; }

  std::mutex mutex;  // guards the three deques
  TaskQueue callbacks, wakes;
  std::deque<Task> releases;
  std::atomic<bool> has_releases = false;    // lets `run_releases` skip the mutex
  Waiter::Clock::time_point callback_began;  // guarded by the GIL
};

TaskQueues& queues = *new TaskQueues;  // never destroyed: the core's threads may outlive statics
thread_local bool is_callback_thread = false;
thread_local bool runs_releases_next = false;  // inside `drop_before_releases`
std::atomic<bool> exiting = false;

// Runs the oldest task, and returns false if there is none.
bool run_next(std::deque<Task>& tasks) {
  std::unique_lock lock(queues.mutex);
  if (tasks.empty()) return false;
  const Task task = tasks.front();
  tasks.pop_front();
  queues.has_releases = !queues.releases.empty();
  lock.unlock();
  with_shutdown_guard([&] { task.run(task.argument); });
  return true;
}

// The body of a task thread. It never returns.
void run_tasks(TaskThread thread) {
  TaskQueue& queue = queues.of(thread);
  is_callback_thread = thread == TaskThread::Callbacks;
  PythonWaiter waiter;
  while (true) {
    const uint64_t seen = queue.notifier.count();  // read first, so that no wake-up is lost
    if (is_callback_thread) {
      run_releases();
      queues.callback_began = Waiter::Clock::now();
    }
    if (!run_next(queue.tasks)) waiter.unlocked([&] { queue.notifier.wait(seen, 24h); });
  }
}

// Waits until the callbacks that are queued now have run, or until the waiter's deadline.
void drain_callbacks(Waiter& waiter) {
  if (!queues.callbacks.has_thread || forked) return;
  static std::atomic<bool> drained;  // static, since the task may run after the deadline
  drained = false;
  post(TaskThread::Callbacks, {[](void*) { drained = true; }, nullptr});
  while (!drained && waiter.sleep([](auto) { usleep(200); })) {
  }
}

// Closes every device, gives running work and its callbacks `grace` seconds to end, and returns
// the errors that nobody has seen. What ended work printed is written first.
nb::list shut_down(nb::handle grace) {
  exiting = true;
  install_shutdown_terminate_handler();
  nb::list unseen;
  const auto devices = Device::all();
  PythonWaiter waiter(grace);
  // Close all before waiting for any, since one device's work may wait for another's event.
  for (const auto& device : devices) {
    PythonWaiter no_wait(PythonWaiter::NoWait{});
    device->queue().close(no_wait);
  }
  for (const auto& device : devices) device->queue().close(waiter);
  drain_callbacks(waiter);
  PythonWaiter past_grace;
  if (!forked) Printouts::flush(Printouts::kAll, past_grace);  // a dropped device may leave some
  for (const auto& device : devices) {
    while (const Failure failure = device->queue().take_unreported()) {
      unseen.append(to_exception(*failure));
    }
  }
  return unseen;
}

// Stores `get` as `__get__` in the dictionary of `type`, for ferrule/_runtime/dynamo.py. Only code
// that inspects the type, as torch.compile does, finds it there. The interpreter binds methods
// through the tp_descr_get slot, which this leaves alone.
void describe_binding(nb::type_object type, nb::handle get) {
  const nb::object members = nb::steal(PyObject_GenericGetDict(type.ptr(), nullptr));
  if (!members.is_valid()) throw nb::python_error();
  PyType_Modified(reinterpret_cast<PyTypeObject*>(type.ptr()));
  members["__get__"] = get;
}

std::optional<Waiter::Clock::duration> to_duration(nb::handle timeout) {
  if (timeout.is_none()) return std::nullopt;
  double seconds = 0;
  if (!nb::try_cast(timeout, seconds)) refuse_type("timeout", "seconds or None", timeout);
  if (std::isnan(seconds))
    throw nb::value_error("timeout is nan; give seconds, or None for no limit");
  if (seconds > 1e9) return std::nullopt;
  return std::chrono::nanoseconds(int64_t(std::max(seconds, 0.0) * 1e9));
}

}  // namespace

nb::object call(nb::handle function, nb::handle first, nb::handle second) {
  PyObject* result = nullptr;
  with_shutdown_guard([&] {
    result = PyObject_CallFunctionObjArgs(function.ptr(), first.ptr(), second.ptr(), nullptr);
  });
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

nb::object call_hook(const char* name, nb::handle first, nb::handle second) {
  // Not imported by the static's initialiser: an import may release the GIL, and a thread that then
  // took the GIL and waited for the initialiser to finish would deadlock.
  static PyObject* hooks = nullptr;
  if (!hooks) hooks = nb::module_::import_("ferrule._hooks").release().ptr();
  return call(nb::getattr(hooks, name), first, second);
}

nb::object to_exception(const Error& error) {
  if (error.origin()) {  // the getter from _hooks.weak_exception, for an error from Event.fail
    nb::object exception = call(static_cast<PyObject*>(error.origin()));
    if (!exception.is_none()) return exception;
  }
  return call_hook("make_exception", nb::int_(int(error.code())), nb::bytes(error.what()));
}

void raise(nb::handle exception) {
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

void refuse_type(const char* what, const char* expected, nb::handle given) {
  fail(Errc::Type, what, " must be ", expected, ", not ", nb::inst_name(given).c_str());
}

PythonWaiter::PythonWaiter(nb::handle timeout) : Waiter(to_duration(timeout)) {}

// Every call that submits work has a waiter, so the printer starts before the first such call that
// prints has returned.
PythonWaiter::~PythonWaiter() {
  run_releases();
  start_printer_if_needed();
}

void PythonWaiter::unlocked(const std::function<void()>& slow) {
  std::exception_ptr failure;
  PyThreadState* const state = PyEval_SaveThread();
  try {
    slow();
  } catch (...) {
    failure = std::current_exception();
  }
  with_shutdown_guard([&] { PyEval_RestoreThread(state); });
  if (failure) std::rethrow_exception(failure);
}

void PythonWaiter::check_interrupt() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  refuse_if_forked();  // a signal handler may fork
}

void PythonWaiter::check_may_wait() {
  if (!is_callback_thread || only_polls_) return;
  fail(Errc::State,
       "a completion callback cannot wait for unfinished work, since other callbacks "
       "would wait behind it; use commit_then for that work, or another thread");
}

void PythonWaiter::warn(const std::string& message) {
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) != 0) throw nb::python_error();
}

void ensure_started(TaskThread thread) {
  TaskQueue& queue = queues.of(thread);
  if (queue.has_thread) return;
  queue.has_thread = true;  // set first, since starting a thread releases the GIL
  try {
    const char* name = thread == TaskThread::Wakes ? "ferrule-wakes" : "ferrule-callbacks";
    call_hook("start_thread", nb::str(name), nb::cpp_function([thread] { run_tasks(thread); }));
  } catch (...) {
    queue.has_thread = false;
    throw;
  }
}

void post(TaskThread thread, Task task) {
  TaskQueue& queue = queues.of(thread);
  {
    std::lock_guard lock(queues.mutex);
    queue.tasks.push_back(task);
  }
  queue.notifier.notify();
}

void make_room_for_callback(Waiter& waiter) {
  if (is_callback_thread) return;  // it would wait for itself
  const auto is_full = [] {
    std::lock_guard lock(queues.mutex);
    return queues.callbacks.tasks.size() >= kMaxWaitingCallbacks;
  };
  while (is_full() && Waiter::Clock::now() - queues.callback_began < kStuckAfter) {
    waiter.sleep([](auto) { usleep(200); });
  }
}

bool on_callback_thread() { return is_callback_thread; }

bool is_exiting() { return exiting; }

std::shared_ptr<void> released_later(Task release) {
  const auto add_to_pending = [release](void*) {
    if (forked) return;
    {
      std::lock_guard lock(queues.mutex);
      queues.releases.push_back(release);
      queues.has_releases = true;
    }
    if (!runs_releases_next) queues.callbacks.notifier.notify();
  };
  return {release.argument, add_to_pending};
}

std::shared_ptr<void> released_later(nb::object object) {
  return released_later(
      {[](void* owned) { Py_DECREF(static_cast<PyObject*>(owned)); }, object.release().ptr()});
}

void drop_before_releases(std::shared_ptr<const void> owner) noexcept {
  const bool outer = std::exchange(runs_releases_next, true);
  owner.reset();
  runs_releases_next = outer;
}

void run_releases() noexcept {
  // A release may destroy a tensor, whose destructor calls this function again. The outer call runs
  // all the releases, so that a long chain of imports cannot overflow the stack.
  thread_local bool running = false;
  if (!queues.has_releases.load(std::memory_order_relaxed) || forked || running) return;
  const nb::error_scope keep_pending_exception;
  running = true;
  while (run_next(queues.releases)) {
  }
  running = false;
}

void bind_interpreter(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    const auto set = [](const Error& error) {
      const nb::object exception = to_exception(error);
      PyErr_SetObject(exception.type().ptr(), exception.ptr());
    };
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      set(error);
    } catch (const std::bad_alloc&) {
      set({Errc::OutOfMemory, "the host is out of memory; commit smaller command buffers"});
    }
  });
  bind_printing();
  module.def("describe_binding", describe_binding, "type"_a, "get"_a);
  module.def("shut_down", shut_down, "grace"_a,
             nb::sig("def shut_down(grace: float) -> list[BaseException]"));
}

}  // namespace ferrule::python
