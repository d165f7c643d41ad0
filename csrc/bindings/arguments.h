// Converts Python values to the core's types. A wrong Python type is refused here, and the core
// checks most values. `what` names the value in an error message.
#pragma once

#include "bindings/objects.h"

namespace ferrule::python {

Number to_number(nb::handle value, const char* what);
Number to_integer(nb::handle value, const char* what);
// Raises BindError for an integer that is negative or needs more than 64 bits.
uint64_t to_unsigned(nb::handle value, const char* what);
// `value` is a number or a Param.
Expression to_expression(nb::handle value, const char* what);
std::optional<Barriers> to_barriers(nb::handle mode);

// `extent` is an integer or a Param.
void set_extent(Grid& grid, size_t axis, nb::handle extent);
// `extents` and `group` are each one value, or a list or tuple of up to three. `group` may be None.
Grid to_grid(Grid::Unit unit, nb::handle extents, nb::handle group);
std::vector<uint64_t> to_sizes(nb::handle threadgroup_memory);

// A dispatch's `args`, converted on the stack. The result points into the list's items without
// owning them, so no Python code, which could change the list, may run while it is in use.
class Arguments {
 public:
  explicit Arguments(nb::handle list);
  ~Arguments() {}
  operator std::span<const Argument>() const { return {slots_, count_}; }
  bool are_contiguous() const { return are_contiguous_; }
  // Borrows from a private copy of `list`, which this was made from. Python code may then run.
  void own(nb::handle list);

 private:
  // Returns false if `list`, or one of its items, must first be converted in Python.
  bool borrow_from(nb::handle list);

  nb::object owned_;  // a tuple of the items, after that conversion or after `own`
  size_t count_;
  bool are_contiguous_;
  union {
    Argument slots_[kMaxSlots];  // in a union, so that unused slots are never constructed
  };
};

// The bytes of an object with the buffer protocol.
class Bytes {
 public:
  Bytes(nb::handle object, int flags = PyBUF_C_CONTIGUOUS) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  ~Bytes() { PyBuffer_Release(&view_); }
  Bytes(const Bytes&) = delete;

  std::span<std::byte> span() const {
    return {static_cast<std::byte*>(view_.buf), size_t(view_.len)};
  }

 private:
  Py_buffer view_;
};

}  // namespace ferrule::python
