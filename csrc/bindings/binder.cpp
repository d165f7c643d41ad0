// Binder, argument tables and indirect command buffers.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings/arguments.h"
#include "bindings/completion.h"
#include "bindings/help/binder.h"
#include "bindings/help/types.h"
#include "bindings/pipelines.h"

namespace ferrule::python {
namespace {

using Unit = Grid::Unit;
using nb::handle;

struct PyIcb : RunsReleases {
  nb::object device;
  std::unique_ptr<IndirectCommandBuffer> core;
};

// ferrule.Binder. Its `with` block is one scope of the core's Binder.
struct PyBinder : RunsReleases {
  PyBinder(nb::object command_buffer, std::optional<Barriers> barriers, bool is_private)
      : owner(std::move(command_buffer)),
        commands(nb::cast<PyCommandBuffer&>(owner)),
        mode(barriers.value_or(commands.core.mode())),
        commits(is_private) {}

  nb::object owner;  // the Python object that keeps `commands` alive
  PyCommandBuffer& commands;
  const Barriers mode;
  const bool commits;  // for `dev.binder()`, whose private command buffer is committed on exit
  std::unique_ptr<Binder> core;  // null until `__enter__`
  nb::object failure;            // the scope's first exception, which every later call raises again
  std::optional<Submitted> submitted;

  // The core's Binder. Throws if the scope has failed or is not open.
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

  // `__exit__`: keeps the scope's work only if neither the block nor any call in it raised.
  void exit(nb::args exception_info) {
    if (!core) return;
    const nb::object first_failure = std::exchange(failure, {});
    const bool block_raised = !exception_info[0].is_none();
    const bool keep = !block_raised && !first_failure.is_valid();
    core->end(keep);
    if (commits && keep) {
      try {
        submitted = commit(commands);
      } catch (...) {
        abandon_if_uncommitted();
        throw;
      }
    }
    abandon_if_uncommitted();
    if (!block_raised && first_failure.is_valid()) raise(first_failure);
  }

  void abandon_if_uncommitted() {
    if (commits && !forked && !commands.core.is_closed()) commands.core.abandon();
  }
};

// Turns `body(self, binder, arguments...)` into a method of ferrule.Binder with a sticky error: an
// exception from `body` is stored in `failure`, and later calls raise it instead of running.
template <class Result, class... Handles>
auto sticky(Result (*body)(PyBinder&, Binder&, Handles...)) {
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

// An argument that accepts None. nanobind would otherwise refuse None before the method runs, and
// that TypeError would not be sticky.
auto any_arg(const char* name) { return nb::arg(name).none(); }

void bind_slots(nb::class_<PyBinder>& binder) {
  binder
      .def("set_pipeline", sticky(+[](PyBinder& self, Binder& b, handle p) {
             b.set_pipeline(find_pipeline(self.commands, p));
           }),
           any_arg("p"), nb::sig("def set_pipeline(self, p: " FR_KERNEL ") -> None"),
           help::binder::kSetPipeline)
      .def("bind_tensor", sticky(+[](PyBinder&, Binder& b, handle t, handle slot) {
             b.bind(to_view(t, "t"), to_slot(slot), {});
           }),
           any_arg("t"), any_arg("slot"),
           nb::sig("def bind_tensor(self, t: " FR_MEMORY ", slot: int) -> None"),
           help::binder::kBindTensor)
      .def("bind_buffer", sticky(+[](PyBinder&, Binder& b, handle buf, handle slot, handle offset) {
             b.bind(to_view(buf, "buf"), to_slot(slot), to_integer(offset, "offset"));
           }),
           any_arg("buf"), any_arg("slot"), any_arg("offset") = 0,
           nb::sig("def bind_buffer(self, buf: " FR_MEMORY ", slot: int, offset: int = 0) -> None"),
           help::binder::kBindBuffer)
      .def("bind_u32", sticky(bind_scalar<DType::U32>), any_arg("v"), any_arg("slot"),
           nb::sig("def bind_u32(self, v: " FR_INT_OR_PARAM ", slot: int) -> None"),
           help::binder::kBindU32)
      .def("bind_i32", sticky(bind_scalar<DType::I32>), any_arg("v"), any_arg("slot"),
           nb::sig("def bind_i32(self, v: " FR_INT_OR_PARAM ", slot: int) -> None"),
           help::binder::kBindI32)
      .def("bind_f32", sticky(bind_scalar<DType::F32>), any_arg("v"), any_arg("slot"),
           nb::sig("def bind_f32(self, v: " FR_NUMBER " | ferrule.Param, slot: int) -> None"),
           help::binder::kBindF32)
      .def("bind_bytes", sticky(+[](PyBinder&, Binder& b, handle data, handle slot) {
             return b.bind_bytes(Bytes(data).span(), to_slot(slot));
           }),
           any_arg("data"), any_arg("slot"),
           nb::sig("def bind_bytes(self, data: " FR_BYTES ", slot: int) -> int"),
           help::binder::kBindBytes)
      .def("materialize_bytes", sticky(+[](PyBinder&, Binder& b, handle data) {
             return b.materialize(Bytes(data).span());
           }),
           any_arg("data"), nb::sig("def materialize_bytes(self, data: " FR_BYTES ") -> int"),
           help::binder::kMaterializeBytes)
      .def("bind_addr", sticky(+[](PyBinder&, Binder& b, handle address, handle slot) {
             b.bind_address(to_integer(address, "address"), to_slot(slot));
           }),
           any_arg("address"), any_arg("slot"),
           nb::sig("def bind_addr(self, address: int, slot: int) -> None"), help::binder::kBindAddr)
      .def("bind_resource_id", sticky(+[](PyBinder&, Binder& b, handle id, handle slot) {
             b.bind_resource_id(to_integer(id, "id"), to_slot(slot));
           }),
           any_arg("id"), any_arg("slot"),
           nb::sig("def bind_resource_id(self, id: int, slot: int) -> None"),
           help::binder::kBindResourceId)
      .def("set_threadgroup_memory", sticky(+[](PyBinder&, Binder& b, handle index, handle nbytes) {
             b.set_threadgroup_memory(to_integer(index, "index"), to_integer(nbytes, "nbytes"));
           }),
           any_arg("index"), any_arg("nbytes"),
           nb::sig("def set_threadgroup_memory(self, index: int, nbytes: int) -> None"),
           help::binder::kSetThreadgroupMemory)
      .def("adopt_argument_table", sticky(+[](PyBinder&, Binder& b, handle table) {
             return b.adopt(expect<PyTable>(table, "table", "an ArgumentTable").core);
           }),
           any_arg("table"),
           nb::sig("def adopt_argument_table(self, table: ferrule.ArgumentTable) -> bool"),
           help::binder::kAdoptArgumentTable)
      .def("latch_argument_table", sticky(+[](PyBinder&, Binder&) {}),
           help::binder::kLatchArgumentTable);
}

void bind_dispatches(nb::class_<PyBinder>& binder) {
  binder
      .def("dispatch", sticky(+[](PyBinder&, Binder& b, handle groups, handle threads) {
             b.dispatch(to_grid(Unit::Groups, groups, threads), false);
           }),
           any_arg("groups"), "threads"_a = nb::none(),
           nb::sig("def dispatch(self, groups: " FR_GRID ", threads: " FR_GROUP
                   " | None = None) -> None"),
           help::binder::kDispatch)
      .def("dispatch_1d", sticky(dispatch_threads<handle>), any_arg("n"),
           nb::sig("def dispatch_1d(self, n: " FR_INT_OR_PARAM ") -> None"),
           help::binder::kDispatch1d)
      .def("dispatch_2d", sticky(dispatch_threads<handle, handle>), any_arg("nx"), any_arg("ny"),
           nb::sig("def dispatch_2d(self, nx: " FR_INT_OR_PARAM ", ny: " FR_INT_OR_PARAM
                   ") -> None"),
           help::binder::kDispatch2d)
      .def("dispatch_3d", sticky(dispatch_threads<handle, handle, handle>), any_arg("nx"),
           any_arg("ny"), any_arg("nz"),
           nb::sig("def dispatch_3d(self, nx: " FR_INT_OR_PARAM ", ny: " FR_INT_OR_PARAM
                   ", nz: " FR_INT_OR_PARAM ") -> None"),
           help::binder::kDispatch3d)
      .def("dispatch_2d_tg",
           sticky(+[](PyBinder&, Binder& b, handle gx, handle gy, handle threads) {
             b.dispatch(to_grid(Unit::Groups, nb::make_tuple(gx, gy), threads), true);
           }),
           any_arg("gx"), any_arg("gy"), any_arg("threads"),
           nb::sig("def dispatch_2d_tg(self, gx: " FR_INT_OR_PARAM ", gy: " FR_INT_OR_PARAM
                   ", threads: int) -> None"),
           help::binder::kDispatch2dTg)
      .def("barrier", sticky(+[](PyBinder&, Binder& b) { b.barrier(); }), help::binder::kBarrier)
      .def(
          "execute_icb",
          sticky(+[](PyBinder&, Binder& b, handle icb, handle start, handle count, handle inherit) {
            const Number first = to_integer(start, "start"), length = to_integer(count, "count");
            b.execute(to_icb(icb), first, length, bool(nb::bool_(inherit)));
          }),
          any_arg("icb"), any_arg("start"), any_arg("count"), "inherit_arg_table"_a = true,
          nb::sig("def execute_icb(self, icb: ferrule.IndirectCommandBuffer, start: int, count: "
                  "int, inherit_arg_table: bool = True) -> None"),
          help::binder::kExecuteIcb)
      .def("optimize_icb",
           sticky(+[](PyBinder&, Binder& b, handle icb, handle start, handle count) {
             b.optimize(to_icb(icb), to_integer(start, "start"), to_integer(count, "count"));
           }),
           any_arg("icb"), any_arg("start"), any_arg("count"),
           nb::sig("def optimize_icb(self, icb: ferrule.IndirectCommandBuffer, start: int, count: "
                   "int) -> None"),
           help::binder::kOptimizeIcb);
}

void set_command(PyIcb& self, handle index, handle subject, handle args, handle groups,
                 handle threads, handle threadgroup_memory) {
  const Number position = to_integer(index, "index");
  const Grid grid = to_grid(Unit::Groups, groups, threads);
  const std::vector<uint64_t> shared = to_sizes(threadgroup_memory);
  if (args.is_none()) {
    return self.core->set(position, find_pipeline(self.device, subject), std::nullopt, grid,
                          shared);
  }
  Arguments arguments(args);
  const Pipeline& pipeline = bind_pipeline(self.device, subject, args, arguments, nullptr);
  self.core->set(position, pipeline, std::span<const Argument>(arguments), grid, shared);
}

}  // namespace

void bind_binder(nb::module_& module, nb::class_<PyDevice>& device,
                 nb::class_<PyCommandBuffer>& commands) {
  with_cached_type(nb::class_<PyTable>(module, "ArgumentTable", help::table::kClass))
      .def("__repr__", [](const PyTable&) { return "<ferrule.ArgumentTable>"; });
  with_cached_type(nb::class_<PyIcb>(module, "IndirectCommandBuffer", help::icb::kClass,
                                     gc_visits<PyIcb, &PyIcb::device>()))
      .def("set", set_command, "index"_a, "pipeline"_a, "args"_a.none(), "groups"_a,
           "threads"_a = nb::none(), "threadgroup_memory"_a = nb::none(),
           nb::sig("def set(self, index: int, pipeline: " FR_KERNEL ", args: " FR_ARGUMENTS
                   " | None, groups: " FR_GRID ", threads: " FR_GROUP
                   " | None = None, threadgroup_memory: " FR_INTS " | None = None) -> None"),
           help::icb::kSet)
      .def("__len__", [](const PyIcb& self) { return self.core->size(); })
      .def("__repr__", [](const PyIcb& self) {
        return concat("<ferrule.IndirectCommandBuffer of ", self.core->size(), " commands>");
      });

  nb::class_<PyBinder> binder(module, "Binder", help::binder::kClass,
                              gc_visits<PyBinder, &PyBinder::owner, &PyBinder::failure>());
  binder
      .def(
          "__enter__",
          [](nb::object self) {
            nb::cast<PyBinder&>(self).enter();
            return self;
          },
          nb::sig("def __enter__(self) -> typing.Self"))
      .def("__exit__", &PyBinder::exit, nb::sig("def __exit__(self, *args: object) -> None"))
      .def_prop_ro(
          "needs_explicit_barriers",
          [](const PyBinder& self) { return self.mode == Barriers::Explicit; },
          help::binder::kNeedsExplicitBarriers)
      .def_prop_ro(
          "submitted", [](const PyBinder& self) { return self.submitted; },
          help::binder::kSubmitted)
      .def("__repr__", [](const PyBinder& self) {
        return concat("<ferrule.Binder on ", nb::repr(self.owner).c_str(), ">");
      });
  bind_slots(binder);
  bind_dispatches(binder);

  const nb::sig signature(
      "def binder(self, barriers: typing.Literal['auto', 'always', 'explicit'] | None = None) -> "
      "ferrule.Binder");
  commands.def(
      "binder",
      [](nb::object self, handle barriers) {
        nb::cast<PyCommandBuffer&>(self).check_open();
        return new PyBinder(self, to_barriers(barriers), false);
      },
      "barriers"_a = nb::none(), signature, help::binder::kOfCommandBuffer);
  device
      .def(
          "binder",
          [](handle self, handle barriers) {
            const auto mode = to_barriers(barriers);
            return new PyBinder(
                nb::cast(new PyCommandBuffer(self, {}), nb::rv_policy::take_ownership), mode, true);
          },
          "barriers"_a = nb::none(), signature, help::binder::kOfDevice)
      .def(
          "argument_table",
          [](PyDevice& self, handle args) {
            return PyTable{{}, std::make_shared<PrebuiltTable>(*self.core, Arguments(args))};
          },
          "args"_a,
          nb::sig("def argument_table(self, args: " FR_ARGUMENTS ") -> ferrule.ArgumentTable"),
          help::table::kOfDevice)
      .def(
          "indirect_command_buffer",
          [](nb::object self, handle size) {
            const auto& core = nb::cast<PyDevice&>(self).core;
            auto icb = std::make_unique<IndirectCommandBuffer>(core, to_integer(size, "size"));
            call(self.attr("_try_icbs"));
            return PyIcb{{}, self, std::move(icb)};
          },
          "size"_a,
          nb::sig("def indirect_command_buffer(self, size: int) -> ferrule.IndirectCommandBuffer"),
          help::icb::kOfDevice);
}

}  // namespace ferrule::python
