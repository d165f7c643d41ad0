// Each op's cache of plans, through which it is recorded. ferrule/ops/_plans.py describes the path.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdlib>
#include <unordered_map>

#include "bindings/op_plan.h"
#include "bindings/op_scratch.h"

namespace ferrule::python {
namespace {

constexpr size_t kMaxPlans = 1024;  // of one op
// A plan may depend on each tensor's address modulo this. The widest load of a kernel needs it.
constexpr uint64_t kPlannedAlignment = 16;

bool allows_tuned_kernels() {
  const char* setting = std::getenv("FERRULE_TUNED");
  return !setting || std::string_view(setting) != "0";
}

using PlanKey = std::vector<uint64_t>;

struct HashPlanKey {
  size_t operator()(const PlanKey& key) const {
    uint64_t hash = 0;
    for (const uint64_t word : key) hash = (std::rotl(hash, 5) ^ word) * 0x9E3779B97F4A7C15;
    return hash;
  }
};

// One call of an op: its operands, and a key of all that its plan may depend on.
class OpArguments {
 public:
  // The key has the addresses of some objects. They are added to `identities`, unless that is null.
  OpArguments(const Device& device, const nb::args& args, const nb::kwargs& constants,
              nb::handle quant_tensor, std::vector<nb::object>* identities)
      : identities_(identities) {
    operands.reserve(2 * args.size());
    key.reserve(16 * args.size());
    key.push_back(device.id());
    key.push_back(tuned);
    for (const nb::handle argument : args) {
      const View* view = as<PyView>(argument);
      const bool has_planes =
          !view && PyType_IsSubtype(Py_TYPE(argument.ptr()),
                                    reinterpret_cast<PyTypeObject*>(quant_tensor.ptr()));
      has_planes ? add_planes(argument) : add_operand(argument, view);
    }
    for (const auto [name, value] : constants) {
      add_constant(name);
      add_constant(value);
    }
  }

  const bool tuned = allows_tuned_kernels();
  std::vector<Operand> operands;
  PlanKey key;

 private:
  void add_identity(nb::handle object) {
    key.push_back(reinterpret_cast<uintptr_t>(object.ptr()));
    if (identities_) identities_->push_back(nb::borrow(object));
  }

  void add_operand(nb::handle object, const View* view) {
    operands.push_back({nb::borrow(object), view});
    add_identity(object.type());
    key.push_back(view ? view->buffer->device : 0);
    if (!view) return;
    const uint64_t dtype = view->dtype ? uint8_t(*view->dtype) : UINT8_MAX;
    const uint64_t flags = 2 * view->buffer->read_only + (view->strides != nullptr);
    key.push_back(view->shape.size() << 32 | view->address() % kPlannedAlignment << 16 |
                  dtype << 8 | flags);
    for (const uint64_t extent : view->shape) key.push_back(extent);
    if (!view->strides) return;
    for (const uint64_t stride : view->strides->by_axis) key.push_back(stride);
  }

  void add_planes(nb::handle quantized) {
    static PyObject* const format = PyUnicode_InternFromString("qdtype");
    static PyObject* const planes[] = {PyUnicode_InternFromString("data"),
                                       PyUnicode_InternFromString("scales")};
    add_identity(nb::getattr(quantized, format));
    for (PyObject* const name : planes) {
      const nb::object plane = nb::getattr(quantized, name);
      add_operand(plane, as<PyView>(plane));
    }
  }

  // Equal strings give one key, and so do equal integers. Other values must be the same object.
  void add_constant(nb::handle value) {
    if (int64_t integer = 0; PyLong_CheckExact(value.ptr()) && nb::try_cast(value, integer)) {
      key.insert(key.end(), {0, uint64_t(integer)});
      return;
    }
    PyObject* canonical = value.inc_ref().ptr();
    if (PyUnicode_CheckExact(canonical)) PyUnicode_InternInPlace(&canonical);
    add_identity(nb::steal(canonical));
  }

  std::vector<nb::object>* const identities_;
};

// Guarded by the GIL. Python code may run, and so other threads, wherever no iterator is held.
class OpPlans {
 public:
  // `make_plan((device, tuned, args), constants)` returns an OpPlan, or raises the op's error.
  OpPlans(std::string op, nb::object make_plan, nb::type_object quant_tensor)
      : op_(std::move(op)), make_plan_(std::move(make_plan)), quant_tensor_(quant_tensor) {}

  void record(nb::handle cb, const nb::args& args, const nb::kwargs& constants) {
    PyCommandBuffer* commands = nullptr;
    if (!nb::try_cast(cb, commands, false) || !commands) {
      fail(Errc::Type, "ops.", op_, " takes a CommandBuffer first, not ",
           nb::str(cb.type().attr("__name__")).c_str());
    }
    OpArguments given(commands->core.device(), args, constants, quant_tensor_, nullptr);
    if (const auto found = known_.find(given.key); found != known_.end()) {
      const nb::object held = found->second.plan;
      OpPlan& plan = *nb::inst_ptr<OpPlan>(held);
      plan.read_numbers(given.operands);
      if (plan.accepts(given.operands)) return plan.record(cb, given.operands);
    }
    plan_and_record(cb, *commands, args, constants);
  }

  size_t size() const { return known_.size(); }

 private:
  struct Entry {
    nb::object plan;
    std::vector<nb::object> identities;  // held so that no other object can reuse their addresses
  };
  using Entries = std::unordered_map<PlanKey, Entry, HashPlanKey>;

  // For a new kind of call, and for one that breaks a rule, since the op's checks word the error.
  [[gnu::noinline]] void plan_and_record(nb::handle cb, PyCommandBuffer& commands,
                                         const nb::args& args, const nb::kwargs& constants) {
    std::vector<nb::object> identities;
    OpArguments given(commands.core.device(), args, constants, quant_tensor_, &identities);
    const nb::object made =
        call(make_plan_, nb::make_tuple(commands.device, given.tuned, args), constants);
    OpPlan& plan = nb::cast<OpPlan&>(made);
    // A full cache starts afresh. The plans still in use are then made once more.
    const Entries dropped = known_.size() < kMaxPlans ? Entries() : std::exchange(known_, {});
    known_.try_emplace(std::move(given.key), Entry{made, std::move(identities)});
    plan.read_numbers(given.operands);
    plan.record(cb, given.operands);
  }

  const std::string op_;
  const nb::object make_plan_, quant_tensor_;
  Entries known_;
};

// Bytes that do not exist. They belong to no device, so nothing can read, write or bind them.
PyView placeholder_memory(size_t nbytes) {
  const auto buffer = std::make_shared<Buffer>();
  buffer->memory.address = kPlannedAlignment;
  buffer->nbytes = nbytes;
  return PyView({{buffer, 0, nbytes}, {}, {}});
}

// Runs `record`, whose ops are planned and compiled but record nothing on `cb`. So their tensors
// may be placeholders. Returns the most scratch memory that one of them needs.
size_t measure_scratch(nb::pointer_and_handle<PyCommandBuffer> cb,
                       nb::typed<nb::callable, void()> record) {
  struct Measuring {
    std::optional<size_t>& nbytes;
    ~Measuring() { nbytes.reset(); }
  } const measuring{ScratchLedger::of(cb.h).measured = 0};
  record();
  return *measuring.nbytes;
}

// Later ops on `cb` take their scratch from `memory`, which must be aligned to 64 bytes, or to
// 256 on CUDA.
void lend_scratch(nb::pointer_and_handle<PyCommandBuffer> cb, nb::handle memory) {
  ScratchLedger::of(cb.h).lent = memory.is_none() ? Span{} : Span(to_view(memory, "memory"));
}

}  // namespace

void bind_op_plans(nb::module_& module) {
  nb::class_<OpPlan>(module, "OpPlan")
      .def(
          "__init__",
          [](OpPlan* self, std::string op, std::string shapes) {
            new (self) OpPlan({std::move(op), std::move(shapes)});
          },
          "op"_a, "shapes"_a)
      .def("keep_apart", &OpPlan::keep_apart, "output"_a, "other"_a, "in_place"_a)
      .def("bound", &OpPlan::bound, "operand"_a, "name"_a, "least"_a, "most"_a)
      .def(
          "bound_param",
          [](OpPlan& self, size_t operand, int64_t least, int64_t most, std::string subject,
             std::string rule) {
            self.bound_param(operand, {Number::of(Wide(least)), Number::of(Wide(most)),
                                       std::move(subject), std::move(rule)});
          },
          "operand"_a, "least"_a, "most"_a, "subject"_a, "rule"_a)
      .def("need_scratch", &OpPlan::need_scratch, "nbytes"_a, "budget"_a, "sources"_a, "result"_a)
      .def(
          "add_dispatch",
          [](OpPlan& self, nb::pointer_and_handle<PyDevice> device, nb::handle kernel,
             nb::tuple args, nb::tuple origins, nb::handle grid, bool counts_groups,
             nb::handle shared, double work) {
            const Grid::Unit unit = counts_groups ? Grid::Unit::Groups : Grid::Unit::Threads;
            self.add_dispatch(device.h, kernel, args, origins, to_grid(unit, grid, nb::none()),
                              to_sizes(shared), work);
          },
          nb::sig("def add_dispatch(self, device: Device, kernel: object, args: tuple[object, "
                  "...], origins: tuple[object, ...], grid: object, counts_groups: bool, "
                  "threadgroup_memory: object, work: float, /) -> None"));
  nb::class_<OpPlans>(module, "OpPlans")
      .def(nb::init<std::string, nb::object, nb::type_object>(), "op"_a, "make_plan"_a,
           "quant_tensor"_a)
      .def("record", &OpPlans::record, "cb"_a.none(), "args"_a, "constants"_a,
           nb::sig("def record(self, cb: object, *args: object, **constants: object) -> None"))
      .def("__len__", &OpPlans::size);
  module.def("allows_tuned_kernels", allows_tuned_kernels);
  module.def("measure_scratch", measure_scratch, "cb"_a, "record"_a);
  module.def("lend_scratch", lend_scratch, "cb"_a, "memory"_a.none());
  module.def("placeholder_memory", placeholder_memory, "nbytes"_a);
}

}  // namespace ferrule::python
