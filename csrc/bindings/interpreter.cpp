#include "bindings/interpreter.h"

#include <unistd.h>

#include <cmath>
#include <deque>

#include "core/api/device.h"

namespace ferrule::python {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxWaitingCallbacks = 1024;
// A callback that takes longer may be waiting for the very thread that submits.
constexpr auto kStuckAfter = 1s;

// Python ends a daemon thread that wants the lock during exit by unwinding its stack, and that
// aborts the process on the way through C++. Such a thread stops here instead.
template <class Call>
auto surviving_exit(Call python_call) {
  struct Park {
    bool armed = true;
    ~Park() {
      while (armed) pause();
    }
  } park;
  const auto result = python_call();
  park.armed = false;
  return result;
}

// The same for a destructor that runs Python, where the unwinding gets no further than `noexcept`.
void survive_exit_in_destructors() {
  static const pthread_t exiting_thread = pthread_self();
  static const std::terminate_handler usual = std::set_terminate([] {
    while (!std::current_exception() && !pthread_equal(pthread_self(), exiting_thread)) pause();
    usual();
  });
}

struct Mailbox {
  struct Served {
    std::deque<Errand> errands;
    Notifier notifier;
    bool has_thread = false;
  };

  Served& operator[](Lane lane) { return lane == Lane::Wakes ? wakes : callbacks; }

  std::mutex mutex;
  Served callbacks, wakes;
  std::deque<Errand> releases;
  std::atomic<bool> has_releases = false;
  Waiter::Clock::time_point callback_began;  // guarded by the interpreter's lock
};

Mailbox& mailbox = *new Mailbox;  // never destroyed: the core's threads may outlive statics
thread_local bool serves_callbacks = false;
std::atomic<bool> exiting = false;

bool run_next(std::deque<Errand>& list) {
  std::unique_lock lock(mailbox.mutex);
  if (list.empty()) return false;
  const Errand errand = list.front();
  list.pop_front();
  mailbox.has_releases = !mailbox.releases.empty();
  lock.unlock();
  return surviving_exit([&] { return errand.run(errand.argument), true; });
}

void serve(Lane lane) {
  Mailbox::Served& served = mailbox[lane];
  serves_callbacks = lane == Lane::Callbacks;
  for (PythonWaiter waiter;;) {
    const uint64_t seen = served.notifier.count();
    if (serves_callbacks) {
      run_releases();
      mailbox.callback_began = Waiter::Clock::now();
    }
    if (!run_next(served.errands)) waiter.unlocked([&] { served.notifier.wait(seen, 24h); });
  }
}

// Gives running work and its callbacks a moment to end, and returns the errors that nobody saw.
nb::list shut_down(nb::handle grace) {
  exiting = true;
  survive_exit_in_destructors();
  nb::list unseen;
  const auto devices = Device::all();
  PythonWaiter waiter(grace);
  for (const auto& device : devices) {
    Waiter at_once(0ns);
    device->queue().close(at_once);
  }
  for (const auto& device : devices) device->queue().close(waiter);
  if (mailbox.callbacks.has_thread && !forked) {
    static std::atomic<bool> drained;
    drained = false;
    post(Lane::Callbacks, {[](void*) { drained = true; }, nullptr});
    while (!drained && waiter.sleep([](auto) { usleep(200); })) {
    }
  }
  for (const auto& device : devices) {
    while (const Failure failure = device->queue().take_unreported()) {
      unseen.append(to_exception(*failure));
    }
  }
  return unseen;
}

// For ferrule/_dynamo.py. Only code that inspects `type` sees `get`: the interpreter binds methods
// through the type's C slot, which stays as it is.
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
  PyObject* const result = surviving_exit([&] {
    return PyObject_CallFunctionObjArgs(function.ptr(), first.ptr(), second.ptr(), nullptr);
  });
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

nb::object call_hook(const char* name, nb::handle first, nb::handle second) {
  static PyObject* hooks = nullptr;  // guarded by the interpreter's lock, which an import may drop
  if (!hooks) hooks = nb::module_::import_("ferrule._hooks").release().ptr();
  return call(nb::getattr(hooks, name), first, second);
}

nb::object to_exception(const Error& error) {
  if (error.origin()) {  // from _hooks.entrust
    if (nb::object own = call(static_cast<PyObject*>(error.origin())); !own.is_none()) return own;
  }
  return call_hook("exception", nb::int_(int(error.code())), nb::bytes(error.what()));
}

void raise(nb::handle exception) {
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

void refuse_type(const char* what, const char* expected, nb::handle given) {
  fail(Errc::Type, what, " must be ", expected, ", not ", nb::inst_name(given).c_str());
}

PythonWaiter::PythonWaiter(nb::handle timeout) : Waiter(to_duration(timeout)) {}

PythonWaiter::~PythonWaiter() { run_releases(); }

void PythonWaiter::unlocked(const std::function<void()>& slow) {
  std::exception_ptr failure;
  PyThreadState* const state = PyEval_SaveThread();
  try {
    slow();
  } catch (...) {
    failure = std::current_exception();
  }
  surviving_exit([&] { return PyEval_RestoreThread(state), true; });
  if (failure) std::rethrow_exception(failure);
}

void PythonWaiter::check_interrupt() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  refuse_if_forked();  // a signal handler may fork
}

void PythonWaiter::check_may_wait() {
  if (!serves_callbacks) return;
  fail(Errc::State,
       "a completion callback cannot wait for unfinished work, since other callbacks "
       "would wait behind it; use commit_then for that work, or another thread");
}

void PythonWaiter::warn(const std::string& message) {
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) != 0) throw nb::python_error();
}

void expect_errands(Lane lane) {
  if (std::exchange(mailbox[lane].has_thread, true)) return;
  try {
    call_hook("start_thread", nb::str(lane == Lane::Wakes ? "ferrule-wakes" : "ferrule-callbacks"),
              nb::cpp_function([lane] { serve(lane); }));
  } catch (...) {
    mailbox[lane].has_thread = false;
    throw;
  }
}

void post(Lane lane, Errand errand) {
  if (std::lock_guard lock(mailbox.mutex); true) mailbox[lane].errands.push_back(errand);
  mailbox[lane].notifier.notify();
}

void make_room_for_callback(Waiter& waiter) {
  const auto is_full = [] {
    std::lock_guard lock(mailbox.mutex);
    return mailbox.callbacks.errands.size() >= kMaxWaitingCallbacks;
  };
  while (!serves_callbacks && is_full() &&
         Waiter::Clock::now() - mailbox.callback_began < kStuckAfter) {
    waiter.sleep([](auto) { usleep(200); });
  }
}

bool on_callback_thread() { return serves_callbacks; }

bool is_exiting() { return exiting; }

std::shared_ptr<void> released_later(Errand release) {
  return {release.argument, [release](void*) {
            if (forked) return;
            if (std::lock_guard lock(mailbox.mutex); true) {
              mailbox.releases.push_back(release);
              mailbox.has_releases = true;
            }
            mailbox.callbacks.notifier.notify();
          }};
}

std::shared_ptr<void> released_later(nb::object object) {
  return released_later(
      {[](void* held) { Py_DECREF(static_cast<PyObject*>(held)); }, object.release().ptr()});
}

void run_releases() noexcept {
  // A release may free a tensor and so come back here; a long chain must not become a deep stack.
  thread_local bool running = false;
  if (!mailbox.has_releases.load(std::memory_order_relaxed) || forked || running) return;
  const nb::error_scope keep_pending_exception;
  running = true;
  while (run_next(mailbox.releases)) {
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
  module.def("describe_binding", describe_binding, "type"_a, "get"_a);
  module.def("shut_down", shut_down, "grace"_a,
             nb::sig("def shut_down(grace: float) -> list[BaseException]"));
}

}  // namespace ferrule::python
