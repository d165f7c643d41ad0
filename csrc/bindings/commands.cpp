// CommandBuffer and Tape.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings/arguments.h"
#include "bindings/completion.h"

namespace ferrule::python {
namespace {

using Unit = Grid::Unit;

struct PyTape : RunsReleases {
  nb::object device;
  std::shared_ptr<Tape> core;
};

// Arguments are converted last: until then Python code may run, and change the list or close
// `self`.
void dispatch(PyCommandBuffer& self, nb::handle subject, nb::handle args, const Grid& grid,
              nb::handle threadgroup_memory) {
  const Pipeline& pipeline = self.pipeline(subject);
  const std::vector<uint64_t> shared = to_sizes(threadgroup_memory);
  const Arguments arguments(args);
  self.core.recorder().dispatch(pipeline, arguments, grid, shared);
}

template <class Value>
struct Keywords {
  Keywords(const nb::kwargs& given, Value (*convert)(nb::handle, const char*)) {
    for (const auto [name, value] : given) {
      names.push_back(nb::cast<std::string_view>(name));
      values.push_back(convert(value, names.back().data()));
    }
  }

  std::vector<std::string_view> names;
  std::vector<Value> values;
};

// For ferrule/_explain.py: (name, level, ordered by hand, [(role, begin, end, writes)]) by command.
nb::list describe(const Batch& batch) {
  nb::list commands;
  for (const Command& command : batch.commands) {
    const bool is_copy = command.kind == Command::Kind::Copy;
    std::vector<std::string> roles;
    if (is_copy) roles.push_back("source");
    if (!command.pipeline) roles.push_back("destination");
    if (command.pipeline) {
      for (const Parameter& parameter : command.pipeline->signature.parameters) {
        if (parameter.is_array()) roles.push_back(parameter.name);
      }
    }
    nb::list uses;
    for (const auto [id, writes] : batch.bindings_of(command)) {
      const Range& range = batch.ranges[id];
      uses.append(nb::make_tuple(roles[uses.size()], range.begin(), range.end(), bool(writes)));
    }
    commands.append(nb::make_tuple(command.name(), command.level, command.order != 0, uses));
  }
  return commands;
}

nb::object explain(std::span<const std::shared_ptr<const Recording>> batches) {
  nb::list described;
  for (const auto& batch : batches) described.append(describe(*batch));
  return call_hook("explain", described);
}

void rebind(PyTape& self, nb::handle old, nb::handle fresh) {
  const nb::list pairs(call_hook("rebind_pairs", old, fresh));
  std::vector<Move> moves;
  for (nb::handle pair : pairs)
    moves.push_back({&to_view(pair[0], "old"), &to_view(pair[1], "new")});
  self.core->rebind(moves);
  run_releases();
}

void bind_tape(nb::module_& module) {
  remembered(nb::class_<PyTape>(module, "Tape",
                                "Captured work, which keeps alive all that it uses.",
                                holding<PyTape, &PyTape::device>(), nb::is_weak_referenceable()))
      .def_ro("device", &PyTape::device,
              nb::sig("def device(self) -> ferrule._runtime.device.Device"))
      .def(
          "replay",
          [](PyTape& self, const nb::kwargs& params) {
            const Keywords<Number> given(params, to_number);
            PythonWaiter waiter;
            return Submitted{nb::inst_ptr<PyDevice>(self.device)->core,
                             self.core->replay(given.names, given.values, waiter)};
          },
          nb::sig("def replay(self, /, **params: ferrule._hints.Number) -> Submitted"),
          "Queues the work with these values, without waiting for earlier replays.")
      .def("rebind", rebind, "old"_a, "new"_a = nb::none(),
           nb::sig("def rebind(self, old: View | collections.abc.Iterable[tuple[View, View]], "
                   "new: View | None = None) -> None"),
           "Moves every binding inside `old` to the same place in `new`, for later replays.")
      .def("barriers", [](const PyTape& self) { return self.core->recording()->barriers; })
      .def(
          "explain", [](const PyTape& self) { return explain(std::array{self.core->recording()}); },
          nb::sig("def explain(self) -> ferrule._runtime.explain.Explanation"),
          "Why each barrier is there.")
      .def("__len__", [](const PyTape& self) { return self.core->recording()->commands.size(); })
      .def("__repr__", [](const PyTape& self) {
        const auto recording = self.core->recording();
        std::string params;
        for (const std::string& name : recording->names) params += ", Param('" + name + "')";
        return concat("<ferrule.Tape of ", recording->commands.size(), " commands, ",
                      recording->barriers, " barriers", params, ">");
      });
}

template <void (CommandBuffer::*add)(EventRef, uint64_t)>
void add_event(PyCommandBuffer& self, nb::handle event, nb::handle value) {
  (self.core.*add)(expect<PyEvent>(event, "event", "an Event").core,
                   to_unsigned(value, "an event's value"));
}

void leave(PyCommandBuffer& self, nb::args failure) {
  if (self.core.is_closed()) return;
  if (!failure[0].is_none()) return forked ? void() : self.core.abandon();
  commit(self);
}

}  // namespace

nb::class_<PyCommandBuffer> bind_commands(nb::module_& module) {
  bind_tape(module);
  using Self = PyCommandBuffer;
  return nb::class_<Self>(module, "CommandBuffer",
                          "Work being recorded. A refused call raises and changes nothing.",
                          holding<Self, &Self::device>(), nb::is_weak_referenceable())
      .def_ro("device", &Self::device,
              nb::sig("def device(self) -> ferrule._runtime.device.Device"))
      .def(
          "dispatch",
          [](Self& self, nb::handle pipeline, nb::handle args, nb::handle threads,
             nb::handle shared) {
            Grid grid;
            set_extent(grid, 0, threads);
            dispatch(self, pipeline, args, grid, shared);
          },
          "pipeline"_a, "args"_a, "threads"_a, "threadgroup_memory"_a = nb::none(),
          nb::sig("def dispatch(self, pipeline: ferrule._hints.Runnable, args: "
                  "ferrule._hints.Arguments, threads: ferrule._hints.Extent, threadgroup_memory: "
                  "ferrule._hints.Sizes = None) -> None"),
          "Runs exactly `threads` threads in one dimension.")
      .def(
          "dispatch_groups",
          [](Self& self, nb::handle pipeline, nb::handle args, nb::handle groups,
             nb::handle threads, nb::handle shared) {
            dispatch(self, pipeline, args, to_grid(Unit::Groups, groups, threads), shared);
          },
          "pipeline"_a, "args"_a, "groups"_a, "threads"_a = nb::none(),
          "threadgroup_memory"_a = nb::none(),
          nb::sig("def dispatch_groups(self, pipeline: ferrule._hints.Runnable, args: "
                  "ferrule._hints.Arguments, groups: ferrule._hints.Grid, threads: "
                  "ferrule._hints.Group = None, threadgroup_memory: ferrule._hints.Sizes = None) "
                  "-> None"),
          "Runs whole groups of `threads`, which is the kernel's workgroup size by default.")
      .def(
          "dispatch_threads",
          [](Self& self, nb::handle pipeline, nb::handle args, nb::handle grid, nb::handle group,
             nb::handle shared) {
            dispatch(self, pipeline, args, to_grid(Unit::Threads, grid, group), shared);
          },
          "pipeline"_a, "args"_a, "grid"_a, "group"_a = nb::none(),
          "threadgroup_memory"_a = nb::none(),
          nb::sig("def dispatch_threads(self, pipeline: ferrule._hints.Runnable, args: "
                  "ferrule._hints.Arguments, grid: ferrule._hints.Grid, group: "
                  "ferrule._hints.Group = None, threadgroup_memory: ferrule._hints.Sizes = None) "
                  "-> None"),
          "Runs exactly `grid` threads. Groups at the edges are partial.")
      .def(
          "copy",
          [](Self& self, nb::handle source, nb::handle destination) {
            self.core.recorder().copy(to_view(source, "src"), to_view(destination, "dst"));
          },
          "src"_a, "dst"_a, nb::sig("def copy(self, src: View, dst: View) -> None"),
          "Copies bytes. Ranges that overlap copy as memmove does.")
      .def(
          "fill",
          [](Self& self, nb::handle target, nb::handle value) {
            const Number number = to_number(value, "a fill value");
            self.core.recorder().fill(to_view(target, "t"), number);
          },
          "t"_a, "value"_a,
          nb::sig("def fill(self, t: View, value: ferrule._hints.Number) -> None"),
          "Sets every element of a tensor, or every byte of a buffer.")
      .def(
          "execute",
          [](Self& self, nb::handle tape, const nb::kwargs& params) {
            const Keywords<Expression> given(params, to_expression);
            self.core.execute(*expect<PyTape>(tape, "tape", "a Tape").core, given.names,
                              given.values);
          },
          nb::sig(
              "def execute(self, tape: Tape, /, **params: ferrule._hints.Number | Param) -> None"),
          "Records a tape's work here, with a number or another Param for each of its Params.")
      .def(
          "barriers", [](Self& self) { return self.core.barriers(); },
          "How many barriers the work so far needs.")
      .def(
          "explain", [](Self& self) { return explain(self.core.batches()); },
          nb::sig("def explain(self) -> ferrule._runtime.explain.Explanation"),
          "Why each barrier is there.")
      .def("signal_event", add_event<&CommandBuffer::signal_event>, "event"_a, "value"_a,
           nb::sig("def signal_event(self, event: Event, value: int) -> None"),
           "Raises the event to `value` once all work so far has ended.")
      .def("wait_event", add_event<&CommandBuffer::wait_event>, "event"_a, "value"_a,
           nb::sig("def wait_event(self, event: Event, value: int) -> None"),
           "Holds all later work, of later submissions too, until the event reaches `value`.")
      .def("commit", commit, "Queues the work and returns at once.")
      .def(
          "commit_then",
          [](Self& self, nb::handle on_complete) {
            return commit_then(self, on_complete, nullptr);
          },
          "on_complete"_a,
          nb::sig("def commit_then(self, on_complete: ferrule._hints.Callback) -> Pending"),
          "Commits, and calls `on_complete(error or None)` once, on ferrule's callback thread.")
      .def(
          "enqueue_then",
          [](Self& self, nb::handle on_complete) {
            static uint64_t count = 0;
            Deferred deferred(std::make_shared<Event>(concat("Deferred ", ++count)));
            Pending pending = commit_then(self, on_complete, deferred.gate);
            return std::pair(std::move(pending), std::move(deferred));
          },
          "on_complete"_a,
          nb::sig("def enqueue_then(self, on_complete: ferrule._hints.Callback) -> tuple[Pending, "
                  "Deferred]"),
          "Takes a place in the queue now, and starts once the Deferred is committed or dropped.")
      .def(
          "capture", [](Self& self) { return PyTape{{}, self.device, self.core.capture()}; },
          "Turns the work into a Tape, and runs none of it.")
      .def(
          "abandon", [](Self& self) { self.core.abandon(), run_releases(); }, "Drops the work.")
      .def(
          "__enter__", [](nb::object self) { return nb::cast<Self&>(self).core.recorder(), self; },
          nb::sig("def __enter__(self) -> typing.Self"))
      .def("__exit__", leave, nb::sig("def __exit__(self, *args: object) -> None"))
      .def("__repr__", [](const Self& self) {
        return concat("<ferrule.CommandBuffer of ", self.core.size(), " commands, ",
                      self.core.is_closed() ? "closed>" : "open>");
      });
}

}  // namespace ferrule::python
