// Binder, argument tables and indirect command buffers.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings/arguments.h"
#include "bindings/completion.h"

namespace ferrule::python {
namespace {

using Unit = Grid::Unit;
using nb::handle;

struct PyIcb : RunsReleases {
  nb::object device;
  std::unique_ptr<IndirectCommandBuffer> core;
};

struct PyBinder : RunsReleases {
  PyBinder(nb::object target, std::optional<Barriers> barriers, bool own)
      : owner(std::move(target)),
        commands(nb::cast<PyCommandBuffer&>(owner)),
        mode(barriers.value_or(commands.core.mode())),
        commits(own) {}

  nb::object owner;  // of `commands`
  PyCommandBuffer& commands;
  const Barriers mode;
  const bool commits;
  std::unique_ptr<Binder> core;
  nb::object failure;
  std::optional<Submitted> submitted;

  Binder& scope() {
    if (failure.is_valid()) raise(failure);
    if (!core)
      fail(Errc::State, "a Binder works inside its with block; write `with dev.binder() as b:`");
    core->check();
    return *core;
  }

  void enter() {
    if (core) fail(Errc::State, "this Binder was entered already; open another");
    core = std::make_unique<Binder>(commands.core, mode);
  }

  void leave(nb::args thrown) {
    if (!core) return;
    const nb::object first = std::exchange(failure, {});
    const bool raising = !thrown[0].is_none(), keep = !raising && !first.is_valid();
    core->end(keep);
    if (commits && keep) {
      try {
        submitted = commit(commands);
      } catch (...) {
        abandon();
        throw;
      }
    }
    abandon();
    if (!raising && !keep) raise(first);
  }

  void abandon() {
    if (commits && !forked && !commands.core.is_closed()) commands.core.abandon();
  }
};

// Makes a method of `body(self, binder, arguments...)`, whose first failure sticks.
template <class Result, class... Handles>
auto sticking(Result (*body)(PyBinder&, Binder&, Handles...)) {
  return [body](PyBinder& self, Handles... arguments) -> Result {
    Binder& binder = self.scope();
    try {
      return body(self, binder, arguments...);
    } catch (const Error& error) {
      self.failure = to_exception(error);
    } catch (nb::python_error& error) {
      self.failure = nb::borrow(error.value());
      throw;
    }
    raise(self.failure);
  };
}

Number to_slot(handle slot) { return to_integer(slot, "slot"); }

IndirectCommandBuffer& to_icb(handle icb) {
  return *expect<PyIcb>(icb, "icb", "an IndirectCommandBuffer").core;
}

template <DType dtype>
void bind_scalar(PyBinder&, Binder& binder, handle value, handle slot) {
  const Expression* param = as<Expression>(value);
  binder.bind_scalar(param ? Argument::of(*param) : Argument::of(to_number(value, "v")), dtype,
                     to_slot(slot));
}

template <class... Handles>
void dispatch_threads(PyBinder&, Binder& binder, Handles... extents) {
  Grid grid;
  size_t axis = 0;
  (set_extent(grid, axis++, extents), ...);
  binder.dispatch(grid, true);
}

// None reaches the method like any other wrong type, so that its failure sticks too.
auto any(const char* name) { return nb::arg(name).none(); }

void bind_slots(nb::class_<PyBinder>& binder) {
  binder
      .def("set_pipeline", sticking(+[](PyBinder& self, Binder& b, handle p) {
             b.set_pipeline(self.commands.pipeline(p));
           }),
           any("p"), nb::sig("def set_pipeline(self, p: ferrule._hints.Runnable) -> None"))
      .def("bind_tensor", sticking(+[](PyBinder&, Binder& b, handle t, handle slot) {
             b.bind(to_view(t, "t"), to_slot(slot), {});
           }),
           any("t"), any("slot"), nb::sig("def bind_tensor(self, t: View, slot: int) -> None"))
      .def("bind_buffer",
           sticking(+[](PyBinder&, Binder& b, handle buf, handle slot, handle offset) {
             b.bind(to_view(buf, "buf"), to_slot(slot), to_integer(offset, "offset"));
           }),
           any("buf"), any("slot"), any("offset") = 0,
           nb::sig("def bind_buffer(self, buf: View, slot: int, offset: int = 0) -> None"))
      .def("bind_u32", sticking(bind_scalar<DType::U32>), any("v"), any("slot"),
           nb::sig("def bind_u32(self, v: ferrule._hints.Extent, slot: int) -> None"))
      .def("bind_i32", sticking(bind_scalar<DType::I32>), any("v"), any("slot"),
           nb::sig("def bind_i32(self, v: ferrule._hints.Extent, slot: int) -> None"))
      .def("bind_f32", sticking(bind_scalar<DType::F32>), any("v"), any("slot"),
           nb::sig("def bind_f32(self, v: ferrule._hints.Number | Param, slot: int) -> None"))
      .def("bind_bytes", sticking(+[](PyBinder&, Binder& b, handle data, handle slot) {
             return b.bind_bytes(Bytes(data).span(), to_slot(slot));
           }),
           any("data"), any("slot"),
           nb::sig("def bind_bytes(self, data: ferrule._hints.Data, slot: int) -> int"),
           "Binds a copy of `data`, and returns its address, which lasts for the scope.")
      .def("materialize_bytes", sticking(+[](PyBinder&, Binder& b, handle data) {
             return b.materialize(Bytes(data).span());
           }),
           any("data"), nb::sig("def materialize_bytes(self, data: ferrule._hints.Data) -> int"),
           "Returns the address of a copy of `data`, which lasts for the scope.")
      .def("bind_addr", sticking(+[](PyBinder&, Binder& b, handle address, handle slot) {
             b.bind_address(to_integer(address, "address"), to_slot(slot));
           }),
           any("address"), any("slot"),
           nb::sig("def bind_addr(self, address: int, slot: int) -> None"),
           "Binds from `address` to the end of the live buffer or constant that holds it.")
      .def("bind_resource_id", sticking(+[](PyBinder&, Binder& b, handle id, handle slot) {
             b.bind_resource_id(to_integer(id, "id"), to_slot(slot));
           }),
           any("id"), any("slot"),
           nb::sig("def bind_resource_id(self, id: int, slot: int) -> None"),
           "Binds the live native tensor that has this `resource_id`.")
      .def("set_threadgroup_memory",
           sticking(+[](PyBinder&, Binder& b, handle index, handle nbytes) {
             b.set_threadgroup_memory(to_integer(index, "index"), to_integer(nbytes, "nbytes"));
           }),
           any("index"), any("nbytes"),
           nb::sig("def set_threadgroup_memory(self, index: int, nbytes: int) -> None"))
      .def("adopt_argument_table", sticking(+[](PyBinder&, Binder& b, handle table) {
             return b.adopt(expect<PyTable>(table, "table", "an ArgumentTable").core);
           }),
           any("table"), nb::sig("def adopt_argument_table(self, table: ArgumentTable) -> bool"),
           "Makes all slots those of `table`. False if they are already.")
      .def("latch_argument_table", sticking(+[](PyBinder&, Binder&) {}),
           "Keeps the table in use, adopted or the scope's own. Every dispatch latches it anyway.");
}

void bind_dispatches(nb::class_<PyBinder>& binder) {
  binder
      .def("dispatch", sticking(+[](PyBinder&, Binder& b, handle groups, handle threads) {
             b.dispatch(to_grid(Unit::Groups, groups, threads), false);
           }),
           any("groups"), "threads"_a = nb::none(),
           nb::sig("def dispatch(self, groups: ferrule._hints.Grid, threads: ferrule._hints.Group "
                   "= None) -> None"))
      .def("dispatch_1d", sticking(dispatch_threads<handle>), any("n"),
           nb::sig("def dispatch_1d(self, n: ferrule._hints.Extent) -> None"))
      .def("dispatch_2d", sticking(dispatch_threads<handle, handle>), any("nx"), any("ny"),
           nb::sig("def dispatch_2d(self, nx: ferrule._hints.Extent, ny: ferrule._hints.Extent) -> "
                   "None"))
      .def(
          "dispatch_3d", sticking(dispatch_threads<handle, handle, handle>), any("nx"), any("ny"),
          any("nz"),
          nb::sig("def dispatch_3d(self, nx: ferrule._hints.Extent, ny: ferrule._hints.Extent, nz: "
                  "ferrule._hints.Extent) -> None"))
      .def("dispatch_2d_tg",
           sticking(+[](PyBinder&, Binder& b, handle gx, handle gy, handle threads) {
             b.dispatch(to_grid(Unit::Groups, nb::make_tuple(gx, gy), threads), true);
           }),
           any("gx"), any("gy"), any("threads"),
           nb::sig("def dispatch_2d_tg(self, gx: ferrule._hints.Extent, gy: ferrule._hints.Extent, "
                   "threads: int) -> None"))
      .def("barrier", sticking(+[](PyBinder&, Binder& b) { b.barrier(); }))
      .def("execute_icb",
           sticking(+[](PyBinder&, Binder& b, handle icb, handle start, handle count,
                        handle inherit) {
             const Number first = to_integer(start, "start"), length = to_integer(count, "count");
             b.execute(to_icb(icb), first, length, bool(nb::bool_(inherit)));
           }),
           any("icb"), any("start"), any("count"), "inherit_arg_table"_a = true,
           nb::sig("def execute_icb(self, icb: IndirectCommandBuffer, start: int, count: int, "
                   "inherit_arg_table: bool = True) -> None"))
      .def("optimize_icb",
           sticking(+[](PyBinder&, Binder& b, handle icb, handle start, handle count) {
             b.optimize(to_icb(icb), to_integer(start, "start"), to_integer(count, "count"));
           }),
           any("icb"), any("start"), any("count"),
           nb::sig("def optimize_icb(self, icb: IndirectCommandBuffer, start: int, count: int) -> "
                   "None"));
}

void set_command(PyIcb& self, handle index, handle subject, handle args, handle groups,
                 handle threads, handle threadgroup_memory) {
  const Number position = to_integer(index, "index");
  const Pipeline& pipeline = find_pipeline(self.device, subject);
  const Grid grid = to_grid(Unit::Groups, groups, threads);
  const std::vector<uint64_t> shared = to_sizes(threadgroup_memory);
  if (args.is_none()) return self.core->set(position, pipeline, std::nullopt, grid, shared);
  const Arguments arguments(args);
  self.core->set(position, pipeline, std::span<const Argument>(arguments), grid, shared);
}

}  // namespace

void bind_binder(nb::module_& module, nb::class_<PyDevice>& device,
                 nb::class_<PyCommandBuffer>& commands) {
  remembered(
      nb::class_<PyTable>(module, "ArgumentTable", "A prebuilt set of slots. It never changes."))
      .def("__repr__", [](const PyTable&) { return "<ferrule.ArgumentTable>"; });
  remembered(nb::class_<PyIcb>(module, "IndirectCommandBuffer",
                               "Dispatches that are set by index and executed by range.",
                               holding<PyIcb, &PyIcb::device>()))
      .def("set", set_command, "index"_a, "pipeline"_a, "args"_a.none(), "groups"_a,
           "threads"_a = nb::none(), "threadgroup_memory"_a = nb::none(),
           nb::sig("def set(self, index: int, pipeline: ferrule._hints.Runnable, args: "
                   "ferrule._hints.Arguments | None, groups: ferrule._hints.Grid, threads: "
                   "ferrule._hints.Group = None, threadgroup_memory: ferrule._hints.Sizes = None) "
                   "-> None"),
           "Sets one command. With `args=None` it takes the Binder's slots when it is executed.")
      .def("__len__", [](const PyIcb& self) { return self.core->size(); })
      .def("__repr__", [](const PyIcb& self) {
        return concat("<ferrule.IndirectCommandBuffer of ", self.core->size(), " commands>");
      });

  nb::class_<PyBinder> binder(module, "Binder",
                              "A scope of binds and dispatches. Its first failure sticks.",
                              holding<PyBinder, &PyBinder::owner, &PyBinder::failure>());
  binder
      .def(
          "__enter__", [](nb::object self) { return nb::cast<PyBinder&>(self).enter(), self; },
          nb::sig("def __enter__(self) -> typing.Self"))
      .def("__exit__", &PyBinder::leave, nb::sig("def __exit__(self, *args: object) -> None"))
      .def_prop_ro("needs_explicit_barriers",
                   [](const PyBinder& self) { return self.mode == Barriers::Explicit; })
      .def_prop_ro(
          "submitted", [](const PyBinder& self) { return self.submitted; },
          "What `dev.binder()` committed on exit.")
      .def("__repr__", [](const PyBinder& self) {
        return concat("<ferrule.Binder on ", nb::repr(self.owner).c_str(), ">");
      });
  bind_slots(binder);
  bind_dispatches(binder);

  const nb::sig opens("def binder(self, barriers: ferrule._hints.ScopeBarriers = None) -> Binder");
  commands.def(
      "binder",
      [](nb::object self, handle barriers) {
        nb::cast<PyCommandBuffer&>(self).core.recorder();
        return new PyBinder(self, to_barriers(barriers), false);
      },
      "barriers"_a = nb::none(), opens, "A scope that joins this command buffer on a clean exit.");
  device
      .def(
          "binder",
          [](handle self, handle barriers) {
            const auto mode = to_barriers(barriers);
            return new PyBinder(
                nb::cast(new PyCommandBuffer(self, {}), nb::rv_policy::take_ownership), mode, true);
          },
          "barriers"_a = nb::none(), opens, "A scope that is committed on a clean exit.")
      .def(
          "argument_table",
          [](PyDevice& self, handle args) {
            return PyTable{{}, std::make_shared<PrebuiltTable>(*self.core, Arguments(args))};
          },
          "args"_a,
          nb::sig("def argument_table(self, args: ferrule._hints.Arguments) -> ArgumentTable"))
      .def(
          "indirect_command_buffer",
          [](nb::object self, handle size) {
            const auto& core = nb::cast<PyDevice&>(self).core;
            return PyIcb{
                {}, self, std::make_unique<IndirectCommandBuffer>(core, to_integer(size, "size"))};
          },
          "size"_a,
          nb::sig("def indirect_command_buffer(self, size: int) -> IndirectCommandBuffer"));
}

}  // namespace ferrule::python
