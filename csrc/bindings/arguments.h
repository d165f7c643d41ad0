// Python values as the core takes them. These check Python types only; the core checks the values.
#pragma once

#include "bindings/objects.h"

namespace ferrule::python {

Number to_number(nb::handle value, const char* what);
Number to_integer(nb::handle value, const char* what);
// Refuses, with a BindError, what is negative or beyond 64 bits.
uint64_t to_unsigned(nb::handle value, const char* what);
// A number or a Param.
Expression to_expression(nb::handle value, const char* what);
std::optional<Barriers> to_barriers(nb::handle mode);

// Each extent may be a Param. `extents` and `group` are one integer, or a sequence of up to three.
void set_extent(Grid& grid, size_t axis, nb::handle extent);
Grid to_grid(Grid::Unit unit, nb::handle extents, nb::handle group);
std::vector<uint64_t> to_sizes(nb::handle threadgroup_memory);

// A list of arguments. It borrows from the list, so no Python code may run while it is in use.
class Arguments {
 public:
  explicit Arguments(nb::handle list);
  ~Arguments() {}
  operator std::span<const Argument>() const { return {slots_, count_}; }

 private:
  bool borrow_from(nb::handle list);

  nb::object plain_;  // the list again, if some of it had to be converted first
  size_t count_;
  union {
    Argument slots_[kMaxSlots];  // left unconstructed until used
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
