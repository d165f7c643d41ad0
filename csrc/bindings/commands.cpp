// CommandBuffer and Tape.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings/arguments.h"
#include "bindings/completion.h"
#include "bindings/help/commands.h"
#include "bindings/help/types.h"
#include "bindings/pipelines.h"

namespace ferrule::python {
namespace {

using Unit = Grid::Unit;

struct PyTape : RunsReleases {
  nb::object device;
  std::shared_ptr<Tape> core;
};

// `args` is converted last, because Arguments borrows from it. The steps before may run Python
// code, which could change the list or close the command buffer.
void dispatch(PyCommandBuffer& self, nb::handle subject, nb::handle args, const Grid& grid,
              nb::handle threadgroup_memory) {
  const std::vector<uint64_t> shared = to_sizes(threadgroup_memory);
  Arguments arguments(args);
  const Pipeline& pipeline = bind_pipeline(self, subject, args, arguments);
  self.core.recorder().dispatch(pipeline, arguments, grid, shared);
}

// The device of the first tensor or buffer among `args`.
nb::object device_among(const nb::args& args) {
  static PyObject* const attribute = PyUnicode_InternFromString("_device");
  for (const nb::handle item : args) {
    if (as<PyView>(item)) return nb::getattr(item, attribute);
    const Qualified* qualified = as<Qualified>(item);
    if (qualified && qualified->target) return nb::getattr(qualified->target, attribute);
  }
  fail(Errc::Bind, "kernel[threads](...) runs on the device of its tensors, and none of these ",
       args.size(), " arguments is one; use cb.dispatch on a command buffer");
}

// `kernel[threads](*args)`.
Submitted launch(nb::handle subject, nb::handle threads, const nb::args& args,
                 const nb::kwargs& keywords) {
  if (keywords.size()) {
    throw nb::type_error(
        "kernel[threads](...) takes its arguments by position; give constants "
        "to specialize, as in kernel.specialize(N=3)[threads](...)");
  }
  const Grid grid = to_grid(Unit::Threads, threads, nb::none());
  Arguments arguments(args);
  const nb::object owner = device_among(args);
  const std::shared_ptr<Device>& device = nb::cast<PyDevice&>(owner).core;
  const Pipeline& pipeline = bind_pipeline(owner, subject, args, arguments, nullptr);
  CommandBuffer commands(device, std::nullopt);
  commands.recorder().dispatch(pipeline, arguments, grid, {});
  PythonWaiter waiter;
  return {device, commands.commit(waiter)};
}

// The context manager that `cb.label` returns.
struct Label {
  nb::object owner;  // the command buffer
  std::shared_ptr<const std::string> name;
  std::vector<std::shared_ptr<const std::string>> outer = {};  // one for each open `with`

  CommandBuffer& commands() const { return nb::inst_ptr<PyCommandBuffer>(owner)->core; }
};

Label make_label(nb::pointer_and_handle<PyCommandBuffer> self, nb::handle name) {
  if (!nb::isinstance<nb::str>(name)) refuse_type("a label", "a str", name);
  return {nb::borrow(self.h), std::make_shared<const std::string>(to_utf8(name))};
}

void bind_label(nb::module_& module) {
  nb::class_<Label>(module, "Label", gc_visits<Label, &Label::owner>())
      .def("__enter__",
           [](Label& self) { self.outer.push_back(self.commands().enter_label(self.name)); })
      .def(
          "__exit__",
          [](Label& self, nb::args) {
            if (self.outer.empty()) return;
            self.commands().restore_label(std::move(self.outer.back()));
            self.outer.pop_back();
          },
          nb::sig("def __exit__(self, *args: object) -> None"));
}

// The names and values of `**params`. The names point into the dictionary's strings.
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

// For each command, the fields of `Command` in ferrule/_runtime/explain.py: (name, level,
// [(parameter name, begin address, end address, is written)], op, shapes, label).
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
    commands.append(nb::make_tuple(command.name(), command.level, uses) +
                    to_python(batch.annotation_of(uint32_t(&command - batch.commands.data()))));
  }
  return commands;
}

nb::object explain(std::span<const std::shared_ptr<const Recording>> batches) {
  nb::list described;
  for (const auto& batch : batches) described.append(describe(*batch));
  return call_hook("explain", described);
}

void rebind(PyTape& self, nb::handle old, nb::handle replacement) {
  const nb::list pairs(call_hook("rebind_pairs", old, replacement));
  std::vector<Move> moves;
  for (nb::handle pair : pairs)
    moves.push_back({&to_view(pair[0], "old"), &to_view(pair[1], "new")});
  self.core->rebind(moves);
  run_releases();
}

void bind_tape(nb::module_& module) {
  with_cached_type(nb::class_<PyTape>(module, "Tape", help::tape::kClass,
                                      gc_visits<PyTape, &PyTape::device>(),
                                      nb::is_weak_referenceable()))
      .def_ro("device", &PyTape::device, nb::sig("def device(self) -> ferrule.Device"),
              "The `Device` that the tape runs on.")
      .def(
          "replay",
          [](PyTape& self, const nb::kwargs& params) {
            const Keywords<Number> given(params, to_number);
            PythonWaiter waiter;
            return Submitted{nb::inst_ptr<PyDevice>(self.device)->core,
                             self.core->replay(given.names, given.values, waiter)};
          },
          nb::sig("def replay(self, /, **params: " FR_NUMBER ") -> ferrule.Submitted"),
          help::tape::kReplay)
      .def("rebind", rebind, "old"_a, "new"_a = nb::none(),
           nb::sig("def rebind(self, old: " FR_MEMORY " | collections.abc.Iterable[tuple[" FR_MEMORY
                   ", " FR_MEMORY "]], new: " FR_MEMORY " | None = None) -> None"),
           help::tape::kRebind)
      .def(
          "barriers", [](const PyTape& self) { return self.core->recording()->barriers; },
          help::tape::kBarriers)
      .def(
          "explain", [](const PyTape& self) { return explain(std::array{self.core->recording()}); },
          nb::sig("def explain(self) -> ferrule.Explanation"), help::tape::kExplain)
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

// `__exit__`: commits, or abandons if the block raised.
void exit_command_buffer(PyCommandBuffer& self, nb::args exception_info) {
  if (self.core.is_closed()) return;
  if (exception_info[0].is_none()) {
    commit(self);
  } else if (!forked) {
    self.core.abandon();
  }
}

}  // namespace

nb::class_<PyCommandBuffer> bind_commands(nb::module_& module) {
  bind_tape(module);
  bind_label(module);
  module.def("launch", launch, "kernel"_a, "threads"_a.none(), "args"_a, "keywords"_a,
             nb::sig("def launch(kernel: object, threads: object, /, *args: object) -> Submitted"));
  using Self = PyCommandBuffer;
  return nb::class_<Self>(module, "CommandBuffer", help::commands::kClass,
                          gc_visits<Self, &Self::device>(), nb::is_weak_referenceable())
      .def_ro("device", &Self::device, nb::sig("def device(self) -> ferrule.Device"),
              "The `Device` that the command buffer records for.")
      .def(
          "dispatch",
          [](Self& self, nb::handle pipeline, nb::handle args, nb::handle threads,
             nb::handle shared) {
            Grid grid;
            set_extent(grid, 0, threads);
            dispatch(self, pipeline, args, grid, shared);
          },
          "pipeline"_a, "args"_a, "threads"_a, "threadgroup_memory"_a = nb::none(),
          nb::sig("def dispatch(self, pipeline: " FR_KERNEL ", args: " FR_ARGUMENTS
                  ", threads: " FR_INT_OR_PARAM ", threadgroup_memory: " FR_INTS
                  " | None = None) -> None"),
          help::commands::kDispatch)
      .def(
          "dispatch_groups",
          [](Self& self, nb::handle pipeline, nb::handle args, nb::handle groups,
             nb::handle threads, nb::handle shared) {
            dispatch(self, pipeline, args, to_grid(Unit::Groups, groups, threads), shared);
          },
          "pipeline"_a, "args"_a, "groups"_a, "threads"_a = nb::none(),
          "threadgroup_memory"_a = nb::none(),
          nb::sig("def dispatch_groups(self, pipeline: " FR_KERNEL ", args: " FR_ARGUMENTS
                  ", groups: " FR_GRID ", threads: " FR_GROUP
                  " | None = None, threadgroup_memory: " FR_INTS " | None = None) -> None"),
          help::commands::kDispatchGroups)
      .def(
          "dispatch_threads",
          [](Self& self, nb::handle pipeline, nb::handle args, nb::handle grid, nb::handle group,
             nb::handle shared) {
            dispatch(self, pipeline, args, to_grid(Unit::Threads, grid, group), shared);
          },
          "pipeline"_a, "args"_a, "grid"_a, "group"_a = nb::none(),
          "threadgroup_memory"_a = nb::none(),
          nb::sig("def dispatch_threads(self, pipeline: " FR_KERNEL ", args: " FR_ARGUMENTS
                  ", grid: " FR_GRID ", group: " FR_GROUP
                  " | None = None, threadgroup_memory: " FR_INTS " | None = None) -> None"),
          help::commands::kDispatchThreads)
      .def("label", make_label, "name"_a,
           nb::sig("def label(self, name: str) -> contextlib.AbstractContextManager[None]"),
           help::commands::kLabel)
      .def(
          "execute",
          [](Self& self, nb::handle tape, const nb::kwargs& params) {
            const Keywords<Expression> given(params, to_expression);
            self.core.execute(*expect<PyTape>(tape, "tape", "a Tape").core, given.names,
                              given.values);
          },
          nb::sig("def execute(self, tape: ferrule.Tape, /, **params: " FR_NUMBER
                  " | ferrule.Param) -> None"),
          help::commands::kExecute)
      .def(
          "barriers", [](Self& self) { return self.core.barriers(); }, help::commands::kBarriers)
      .def(
          "explain", [](Self& self) { return explain(self.core.batches()); },
          nb::sig("def explain(self) -> ferrule.Explanation"), help::commands::kExplain)
      .def("signal_event", add_event<&CommandBuffer::signal_event>, "event"_a, "value"_a,
           nb::sig("def signal_event(self, event: ferrule.Event, value: int) -> None"),
           help::commands::kSignalEvent)
      .def("wait_event", add_event<&CommandBuffer::wait_event>, "event"_a, "value"_a,
           nb::sig("def wait_event(self, event: ferrule.Event, value: int) -> None"),
           help::commands::kWaitEvent)
      .def("commit", commit, help::commands::kCommit)
      .def(
          "commit_then",
          [](Self& self, nb::handle on_complete) {
            return commit_then(self, on_complete, nullptr);
          },
          "on_complete"_a,
          nb::sig("def commit_then(self, on_complete: " FR_CALLBACK ") -> ferrule.Pending"),
          help::commands::kCommitThen)
      .def(
          "enqueue_then",
          [](Self& self, nb::handle on_complete) {
            static uint64_t count = 0;
            Deferred deferred(std::make_shared<Event>(concat("Deferred ", ++count)));
            Pending pending = commit_then(self, on_complete, deferred.gate);
            return std::pair(std::move(pending), std::move(deferred));
          },
          "on_complete"_a,
          nb::sig("def enqueue_then(self, on_complete: " FR_CALLBACK
                  ") -> tuple[ferrule.Pending, ferrule.Deferred]"),
          help::commands::kEnqueueThen)
      .def(
          "capture", [](Self& self) { return PyTape{{}, self.device, self.core.capture()}; },
          help::commands::kCapture)
      .def(
          "abandon",
          [](Self& self) {
            self.core.abandon();
            run_releases();
          },
          help::commands::kAbandon)
      .def(
          "__enter__",
          [](nb::object self) {
            nb::cast<Self&>(self).check_open();
            return self;
          },
          nb::sig("def __enter__(self) -> typing.Self"))
      .def("__exit__", exit_command_buffer, nb::sig("def __exit__(self, *args: object) -> None"))
      .def("__repr__", [](const Self& self) {
        return concat("<ferrule.CommandBuffer of ", self.core.size(), " commands, ",
                      self.core.is_closed() ? "closed>" : "open>");
      });
}

}  // namespace ferrule::python
