#include "bindings/completion.h"

#include <nanobind/stl/string.h>

#include "bindings/arguments.h"
#include "bindings/help/completion.h"
#include "bindings/printing.h"

namespace ferrule::python {
namespace {

// Posts `function` to `thread` once the work has ended. Returns a ticket for Queue::unwatch.
template <class Function>
uint64_t when_ended(const Submitted& work, TaskThread thread, Function function) {
  // The watcher owns `function` until it posts the task, which then takes over. The shared_ptr is
  // there because a watcher is a std::function, and so must be copyable.
  const auto owned = std::make_shared<std::unique_ptr<Function>>(new Function(std::move(function)));
  const auto run_and_delete = [](void* argument) {
    const std::unique_ptr<Function> posted(static_cast<Function*>(argument));
    (*posted)();
  };
  const auto watcher = [=] { post(thread, {run_and_delete, owned->release()}); };
  return work.device->queue().watch(*work.job, watcher);
}

// Calls `function(argument())`, and sends any Python exception to sys.unraisablehook.
void call_unraisable(nb::handle function, const std::function<nb::object()>& argument) {
  try {
    call(function, argument());
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(function);
  }
}

bool is_done(const Submitted& work) {
  return work.device->queue().has_ended(*work.job) &&
         (!work.called_back || work.called_back->value());
}

void wait(const Submitted& work, nb::handle timeout) {
  Queue& queue = work.device->queue();
  PythonWaiter waiter(timeout);
  // All callbacks run on one thread, so a callback that waited for another would deadlock.
  const bool awaits_callback = work.called_back && !on_callback_thread();
  if (!queue.wait(*work.job, waiter) ||
      (awaits_callback && !queue.wait(*work.called_back, 1, waiter))) {
    raise(call_hook("timeout_error", timeout, nb::str(queue.obstacle().value_or("").c_str())));
  }
  queue.report(*work.job);
}

uint64_t event_value(const PyEvent& self) {
  refuse_if_forked();
  return self.core->value();
}

bool wait_for_event(PyEvent& self, nb::handle given, nb::handle timeout) {
  Queue& queue = self.device->queue();
  Event& event = *self.core;
  PythonWaiter waiter(timeout);
  const uint64_t value = to_unsigned(given, "an event's value");
  const bool timed_out = !queue.wait_while_open(event, value, waiter);
  // The second wait only reads the outcome, except at exit. There the exit handler has closed the
  // device, and a daemon thread should stay blocked, as on a threading.Event, and print no error.
  PythonWaiter no_wait(PythonWaiter::NoWait{});
  const bool stays_blocked = !timed_out && is_exiting();
  const bool reached = queue.wait(event, value, stays_blocked ? waiter : no_wait);
  queue.throw_unreported();
  if (reached || timed_out) return reached;
  fail(Errc::State, "the device of ", event.name(), " was closed with the event at ", event.value(),
       ", short of ", value, "; signal it before closing");
}

void bind_event(nb::module_& module) {
  // An Event has a `__dict__` so that _hooks.weak_exception can keep the exception there.
  with_cached_type(nb::class_<PyEvent>(module, "Event", help::event::kClass, nb::dynamic_attr()))
      .def_prop_ro("value", event_value, help::event::kValue)
      .def(
          "signal",
          [](PyEvent& self, nb::handle value) {
            refuse_if_forked();
            self.core->signal(to_unsigned(value, "an event's value"));
          },
          "value"_a, nb::sig("def signal(self, value: int) -> None"), help::event::kSignal)
      .def("wait", wait_for_event, "value"_a, "timeout"_a = nb::none(),
           nb::sig("def wait(self, value: int, timeout: float | None = None) -> bool"),
           help::event::kWait)
      .def(
          "fail",
          [](nb::handle_t<PyEvent> self, nb::handle error) {
            refuse_if_forked();
            if (!PyExceptionInstance_Check(error.ptr()))
              refuse_type("error", "an exception", error);
            ensure_started(TaskThread::Callbacks);
            const nb::bytes text(call_hook("describe_exception", error));
            const auto origin = released_later(call_hook("weak_exception", self, error));
            nb::cast<PyEvent&>(self).core->fail(
                std::make_shared<Error>(Errc::State, text.c_str(), origin));
          },
          "error"_a, nb::sig("def fail(self, error: BaseException) -> None"), help::event::kFail)
      .def("__repr__", [](const PyEvent& self) {
        return concat("<ferrule.Event '", self.core->name(), "' at ", event_value(self), ">");
      });
}

}  // namespace

Submitted commit(PyCommandBuffer& commands) {
  PythonWaiter waiter;
  return {nb::inst_ptr<PyDevice>(commands.device)->core, commands.core.commit(waiter)};
}

Pending commit_then(PyCommandBuffer& commands, nb::handle on_complete, EventRef gate) {
  if (!PyCallable_Check(on_complete.ptr())) refuse_type("on_complete", "callable", on_complete);
  refuse_if_forked();
  ensure_started(TaskThread::Callbacks);
  PythonWaiter waiter;
  make_room_for_callback(waiter);
  const Pending work{{nb::inst_ptr<PyDevice>(commands.device)->core,
                      commands.core.commit(waiter, std::move(gate)),
                      std::make_shared<Event>("a callback")}};
  when_ended(work, TaskThread::Callbacks, [work, callback = nb::borrow(on_complete)] {
    write_printouts();
    const Failure& failure = work.job->failure;
    if (failure) work.device->queue().mark_reported(*work.job);
    call_unraisable(callback, [&] { return failure ? to_exception(*failure) : nb::none(); });
    work.called_back->signal(1);
  });
  return work;
}

void bind_completion(nb::module_& module) {
  nb::class_<Submitted>(module, "Submitted", help::submitted::kClass)
      .def("wait", wait, "timeout"_a = nb::none(),
           nb::sig("def wait(self, timeout: float | None = None) -> None"), help::submitted::kWait)
      .def_prop_ro("done", is_done, help::submitted::kDone)
      .def(
          "__enter__", [](nb::object self) { return self; },
          nb::sig("def __enter__(self) -> typing.Self"))
      .def(
          "__exit__",
          [](const Submitted& self, nb::args exception_info) {
            if (exception_info[0].is_none()) wait(self, nb::none());
          },
          nb::sig("def __exit__(self, *args: object) -> None"))
      .def(
          "__await__", [](nb::handle self) { return call_hook("await_work", self); },
          nb::sig("def __await__(self) -> collections.abc.Generator[typing.Any, None, None]"))
      .def(
          "_watch",
          [](const Submitted& self, nb::object wake) {
            refuse_if_forked();
            // A Pending is done only once its callback has returned, so `wake` must run after
            // the callback, on the same thread.
            const TaskThread thread = self.called_back ? TaskThread::Callbacks : TaskThread::Wakes;
            ensure_started(thread);
            return when_ended(self, thread,
                              [wake] { call_unraisable(wake, [] { return nb::object(); }); });
          },
          "wake"_a)
      .def(
          "_unwatch",
          [](const Submitted& self, uint64_t ticket) {
            if (!forked) self.device->queue().unwatch(*self.job, ticket);
          },
          "ticket"_a)
      .def("__repr__", [](const Submitted& self) {
        const char* state = !is_done(self) ? "unfinished" : self.job->failure ? "failed" : "done";
        return concat("<ferrule.", self.called_back ? "Pending " : "Submitted ", state, ">");
      });
  nb::class_<Pending, Submitted>(module, "Pending", help::submitted::kPending);
  nb::class_<Deferred>(module, "Deferred", help::deferred::kClass)
      .def(
          "commit",
          [](Deferred& self) {
            refuse_if_forked();
            self.gate->signal(1);
          },
          help::deferred::kCommit)
      .def("__repr__",
           [](const Deferred& self) { return concat("<ferrule.", self.gate->name(), ">"); });
  bind_event(module);
}

}  // namespace ferrule::python
