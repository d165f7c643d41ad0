#include "bindings/arguments.h"

#include <nanobind/stl/string.h>

#include <limits>

#include "bindings/help/arguments.h"
#include "bindings/help/types.h"

namespace ferrule::python {
namespace {

struct PyRead : Qualified {};
struct PyWrite : Qualified {};
struct PySame : Qualified {};

// Exact for an integer that fits i64 or u64. A larger one is rounded to a double, so that it can
// still be a float argument, or appear in an error message.
Number from_long(PyObject* value) {
  int overflow;
  const long long small = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (overflow == 0) return Number::of(Wide(small));
  const unsigned long long large = PyLong_AsUnsignedLongLong(value);
  if (!PyErr_Occurred()) return Number::of(Wide(large));
  PyErr_Clear();
  const double rounded = PyLong_AsDouble(value);
  if (!PyErr_Occurred()) return Number::rounded(rounded);
  PyErr_Clear();
  return Number::rounded(overflow * std::numeric_limits<double>::max());
}

// The NumPy scalar types that have been converted in Python once, and whether each is a float.
// Their conversions are C functions, so from then on they are read here. Guarded by the GIL.
std::vector<std::pair<PyTypeObject*, bool>> numpy_scalar_types;

// `plain` is the Python number that `value` was converted to.
void learn_numpy_scalar(nb::handle value, nb::handle plain) {
  const auto is_known = [&](const auto& known) { return known.first == Py_TYPE(value.ptr()); };
  const nb::object dtype = nb::getattr(value, "dtype", nb::none());
  // This leaves out arrays, and subclasses that are written in Python.
  if (!nb::getattr(dtype, "type", nb::none()).is(value.type())) return;
  if (!nb::isinstance(value, nb::module_::import_("numpy").attr("generic"))) return;
  if (std::ranges::any_of(numpy_scalar_types, is_known)) return;
  numpy_scalar_types.emplace_back(Py_TYPE(value.ptr()), PyFloat_Check(plain.ptr()));
  value.type().inc_ref();
}

std::optional<Number> from_numpy_scalar(PyObject* value) {
  for (const auto& [type, is_float] : numpy_scalar_types) {
    if (type != Py_TYPE(value)) continue;
    const nb::object plain = nb::steal(is_float ? PyNumber_Float(value) : PyNumber_Long(value));
    if (!plain.is_valid()) throw nb::python_error();
    return is_float ? Number::of(PyFloat_AsDouble(plain.ptr())) : from_long(plain.ptr());
  }
  return std::nullopt;
}

// `value` as a Python int or float, or None.
nb::object plain_number(nb::handle value) {
  nb::object plain = call_hook("plain_number", value);
  if (!plain.is_none()) learn_numpy_scalar(value, plain);
  return plain;
}

// `as<PyView>`, without a search of the bases if the class is that of the last view. The reference
// keeps another class from taking its address. Guarded by the GIL.
const View* as_view(PyObject* item) {
  static PyObject* last_class = nullptr;
  PyObject* const item_class = reinterpret_cast<PyObject*>(Py_TYPE(item));
  if (item_class == last_class) return nb::inst_ready(item) ? nb::inst_ptr<PyView>(item) : nullptr;
  const View* view = as<PyView>(item);
  // Only the garbage collector frees a class, so dropping the old one runs no Python code.
  if (view) Py_XDECREF(std::exchange(last_class, Py_NewRef(item_class)));
  return view;
}

// Constructs `*slot` from `item`, which it may point into. Returns false for any type whose
// conversion would run Python code.
bool borrow_argument(PyObject* item, Argument* slot) {
  if (PyFloat_CheckExact(item)) {
    new (slot) Argument(Argument::of(Number::of(PyFloat_AsDouble(item))));
  } else if (PyLong_Check(item)) {
    new (slot) Argument(Argument::of(from_long(item)));
  } else if (const View* view = as_view(item)) {
    new (slot) Argument(Argument::of(*view));
  } else if (const std::optional<Number> number = from_numpy_scalar(item)) {
    new (slot) Argument(Argument::of(*number));
  } else if (const Expression* param = as<Expression>(item)) {
    new (slot) Argument(Argument::of(*param));
  } else if (const Qualified* qualified = as<Qualified>(item)) {
    new (slot) Argument(qualified->argument);
  } else if (PyBytes_CheckExact(item)) {
    const std::span bytes(PyBytes_AsString(item), size_t(PyBytes_Size(item)));
    new (slot) Argument{.kind = Argument::Kind::Bytes, .bytes = std::as_bytes(bytes)};
  } else {
    return false;
  }
  return true;
}

template <class Visit>
void for_each_axis(nb::handle extents, Visit visit) {
  if (!PyTuple_Check(extents.ptr()) && !PyList_Check(extents.ptr())) return visit(0, extents);
  const nb::tuple axes(extents);
  if (axes.size() < 1 || axes.size() > 3) {
    fail(Errc::Dispatch, "a grid or group has ", axes.size(), " dimensions; it must have 1 to 3");
  }
  for (size_t axis = 0; axis < axes.size(); ++axis) visit(axis, axes[axis]);
}

template <class T>
void bind_access(nb::module_& module, const char* name, Argument::Intent intent, const char* doc) {
  nb::class_<T, Qualified>(module, name, doc)
      .def(
          "__init__",
          [intent](T* self, nb::handle x, nb::handle offset) {
            Argument argument = Argument::of(to_view(x, "x"));
            argument.intent = intent;
            argument.offset = to_unsigned(offset, "offset");
            new (self) T{{nb::borrow(x), argument}};
          },
          "x"_a, "offset"_a = 0,
          nb::sig("def __init__(self, x: " FR_MEMORY ", offset: int = 0) -> None"))
      .def("__repr__", [name](const T& self) {
        return concat(name, "(", nb::repr(self.target).c_str(), ", ", self.argument.offset, ")");
      });
}

void bind_operator(nb::class_<Expression>& param, const std::string& name, Expression::Op op) {
  for (const bool reflected : {false, true}) {
    const std::string method = concat(reflected ? "__r" : "__", name, "__");
    const auto apply = [op, reflected](const Expression& self, nb::handle other) {
      const Expression* given = as<Expression>(other);
      const Expression operand =
          given ? *given : Expression(to_integer(other, "a Param's operand"));
      return reflected ? Expression(op, operand, self) : Expression(op, self, operand);
    };
    const std::string signature =
        concat("def ", method, "(self, other: int | ferrule.Param, /) -> ferrule.Param");
    param.def(method.c_str(), apply, nb::sig(signature.c_str()));
  }
}

}  // namespace

Number to_number(nb::handle value, const char* what) {
  if (PyLong_Check(value.ptr())) return from_long(value.ptr());
  if (PyFloat_Check(value.ptr())) return Number::of(PyFloat_AsDouble(value.ptr()));
  if (const std::optional<Number> number = from_numpy_scalar(value.ptr())) return *number;
  const nb::object plain = plain_number(value);
  if (plain.is_none()) refuse_type(what, "a number", value);
  return to_number(plain, what);
}

Number to_integer(nb::handle value, const char* what) {
  if (PyLong_Check(value.ptr())) return from_long(value.ptr());
  if (const auto number = from_numpy_scalar(value.ptr()); number && number->is_integer)
    return *number;
  const nb::object plain = plain_number(value);
  if (!PyLong_Check(plain.ptr())) refuse_type(what, "an integer", value);
  return from_long(plain.ptr());
}

uint64_t to_unsigned(nb::handle value, const char* what) {
  const Number number = to_integer(value, what);
  if (const auto bits = number.encode(DType::U64)) return *bits;
  fail(Errc::Bind, what, " is ", number, "; it must be 0 to ", UINT64_MAX);
}

Expression to_expression(nb::handle value, const char* what) {
  const Expression* param = as<Expression>(value);
  return param ? *param : Expression(to_number(value, what));
}

std::optional<Barriers> to_barriers(nb::handle mode) {
  if (mode.is_none()) return std::nullopt;
  if (!nb::isinstance<nb::str>(mode)) refuse_type("barriers", "a str or None", mode);
  if (mode.equal(nb::str("auto"))) return Barriers::Auto;
  if (mode.equal(nb::str("always"))) return Barriers::Always;
  if (mode.equal(nb::str("explicit"))) return Barriers::Explicit;
  fail(Errc::Dispatch, "barriers is ", nb::repr(mode).c_str(),
       "; it must be 'auto', 'always' or, for a Binder, 'explicit'");
}

void set_extent(Grid& grid, size_t axis, nb::handle extent) {
  if (PyLong_Check(extent.ptr())) {
    int overflow;  // which gives -1, and so is out of range
    grid.extents[axis] = PyLong_AsLongLongAndOverflow(extent.ptr(), &overflow);
    if (grid.extents[axis] <= kMaxExtent) return;
  } else if (const Expression* param = as<Expression>(extent)) {
    return grid.set(axis, *param);
  }
  grid.extents[axis] = to_extent(to_integer(extent, "a grid extent"));
}

Grid to_grid(Grid::Unit unit, nb::handle extents, nb::handle group) {
  Grid grid{.unit = unit};
  for_each_axis(extents, [&](size_t axis, nb::handle extent) { set_extent(grid, axis, extent); });
  if (group.is_none()) return grid;
  Dim3& size = grid.group.emplace(Dim3{1, 1, 1});
  for_each_axis(group, [&](size_t axis, nb::handle extent) {
    size[axis] = to_extent(to_integer(extent, "a group extent"));
  });
  return grid;
}

std::vector<uint64_t> to_sizes(nb::handle threadgroup_memory) {
  std::vector<uint64_t> sizes;
  if (threadgroup_memory.is_none()) return sizes;
  if (!PySequence_Check(threadgroup_memory.ptr())) {
    refuse_type("threadgroup_memory", "a list of sizes in bytes", threadgroup_memory);
  }
  for (nb::handle size : threadgroup_memory) {
    const Number nbytes = to_integer(size, "a threadgroup memory size");
    const auto bits = nbytes.encode(DType::U64);
    if (!bits) fail(Errc::Dispatch, "a threadgroup memory size is ", nbytes, "; it counts bytes");
    sizes.push_back(*bits);
  }
  return sizes;
}

bool Arguments::borrow_from(nb::handle list) {
  PyObject* const items = list.ptr();
  const bool is_list = PyList_CheckExact(items);
  if (!is_list && !PyTuple_CheckExact(items)) return false;
  count_ = is_list ? NB_LIST_GET_SIZE(items) : NB_TUPLE_GET_SIZE(items);
  if (count_ > kMaxSlots) {
    fail(Errc::Bind, count_, " arguments were given, and there are only ", kMaxSlots, " slots");
  }
  are_contiguous_ = true;
  for (size_t slot = 0; slot < count_; ++slot) {
    PyObject* const item = is_list ? NB_LIST_GET_ITEM(items, slot) : NB_TUPLE_GET_ITEM(items, slot);
    if (!borrow_argument(item, slots_ + slot)) return false;
    if (slots_[slot].view && slots_[slot].view->strides) are_contiguous_ = false;
  }
  return true;
}

Arguments::Arguments(nb::handle list) {
  if (borrow_from(list)) return;
  const bool is_plain = PyList_CheckExact(list.ptr()) || PyTuple_CheckExact(list.ptr());
  const nb::tuple given = is_plain ? nb::tuple(list) : nb::tuple();
  owned_ = call_hook("plain_arguments", is_plain ? nb::handle(given) : list);
  for (size_t slot = 0; slot < given.size(); ++slot) {
    const nb::object plain = owned_[slot];
    if (PyLong_Check(plain.ptr()) || PyFloat_Check(plain.ptr()))
      learn_numpy_scalar(given[slot], plain);
  }
  if (!borrow_from(owned_)) fail(Errc::Type, "an argument was made without calling its __init__");
}

void Arguments::own(nb::handle list) {
  if (owned_.is_valid() || PyTuple_CheckExact(list.ptr())) return;
  owned_ = nb::tuple(list);
  if (!borrow_from(owned_)) fail(Errc::Type, "the list of arguments changed during the dispatch");
}

void bind_arguments(nb::module_& module) {
  auto param = with_cached_type(nb::class_<Expression>(module, "Param", help::kParam));
  param.def(nb::init<std::string>(), "name"_a).def("__repr__", &Expression::text);
  // With this, NumPy leaves `np.int32(2) * param` to Param.__rmul__.
  param.attr("__array_ufunc__") = nb::none();
  bind_operator(param, "add", Expression::Op::Add);
  bind_operator(param, "sub", Expression::Op::Subtract);
  bind_operator(param, "mul", Expression::Op::Multiply);
  bind_operator(param, "floordiv", Expression::Op::FloorDivide);

  with_cached_type(nb::class_<Qualified>(module, "Qualified"));
  bind_access<PyRead>(module, "Read", Argument::Intent::Read, help::kRead);
  bind_access<PyWrite>(module, "Write", Argument::Intent::Write, help::kWrite);
  nb::class_<PySame, Qualified>(module, "Same", help::kSame)
      .def(
          "__init__",
          [](PySame* self, nb::handle index, nb::handle offset) {
            const uint64_t slot = to_unsigned(index, "index"),
                           bytes = to_unsigned(offset, "offset");
            if (slot >= kMaxSlots)
              fail(Errc::Bind, "index is ", slot, "; slots are 0 to ", kMaxSlots - 1);
            new (self) PySame{
                {{}, {.kind = Argument::Kind::Same, .same = uint32_t(slot), .offset = bytes}}};
          },
          "index"_a, "offset"_a = 0,
          nb::sig("def __init__(self, index: int, offset: int = 0) -> None"))
      .def("__repr__", [](const PySame& self) {
        return concat("Same(", self.argument.same, ", ", self.argument.offset, ")");
      });
}

}  // namespace ferrule::python
