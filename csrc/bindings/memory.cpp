// View, the native base of Tensor and Buffer: allocating one, and copying to and from the host.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings/arguments.h"
#include "bindings/help/types.h"

namespace ferrule::python {
namespace {

void init_view(PyView* self, const PyView& parent, size_t offset, size_t nbytes,
               std::optional<uint8_t> dtype, std::vector<uint64_t> shape) {
  if (offset > parent.nbytes || nbytes > parent.nbytes - offset) {
    fail(Errc::Bind, "a view of ", nbytes, " bytes at offset ", offset, " passes the end of its ",
         "buffer of ", parent.nbytes, "; use a smaller shape or offset");
  }
  const Span span{parent.buffer, parent.offset + offset, nbytes};
  new (self) PyView({span, dtype ? std::optional(DType(*dtype)) : std::nullopt, std::move(shape)});
}

void init_strided(PyView* self, const PyView& parent, size_t offset, uint8_t dtype,
                  std::vector<uint64_t> shape, const std::vector<uint64_t>& strides) {
  new (self) PyView(View::strided(parent, offset, DType(dtype), std::move(shape), strides));
}

// The start of `host`, which must have exactly as many bytes as `view`.
std::byte* host_data(const Bytes& host, const View& view) {
  if (host.span().size() == view.element_bytes()) return host.span().data();
  fail(Errc::Bind, "the data has ", host.span().size(), " bytes, and the memory ",
       view.element_bytes());
}

}  // namespace

void bind_memory(nb::module_& module) {
  with_cached_type(nb::class_<PyView>(module, "View", nb::is_weak_referenceable()))
      .def("__init__", init_view, "parent"_a, "offset"_a, "nbytes"_a, "dtype"_a.none(), "shape"_a)
      .def("__init__", init_strided, "parent"_a, "offset"_a, "dtype"_a, "shape"_a, "strides"_a)
      .def_prop_ro(
          "nbytes", [](const PyView& self) { return self.element_bytes(); },
          "The size in bytes. For a strided view it is that of the elements, without the gaps.")
      .def_prop_ro(
          "is_contiguous", [](const PyView& self) { return !self.strides; },
          "Whether the elements lie in C order with no gaps, as they do in a new tensor.")
      .def_prop_ro("_bounding_bytes", [](const PyView& self) { return self.nbytes; })
      .def_prop_ro(
          "gpu_address", [](const PyView& self) { return self.address(); },
          "The address of the first byte, as this device's kernels see it.")
      .def_prop_ro(
          "read_only", [](const PyView& self) { return self.unwritable() != nullptr; },
          "Whether writing is refused: for read-only memory imported through DLPack, and for a\n"
          "view whose elements overlap, as a broadcast's do.")
      .def(
          "overlaps",
          [](const PyView& self, const PyView& other) { return self.shares_a_byte(other); },
          "other"_a, nb::sig("def overlaps(self, other: " FR_MEMORY ") -> bool"),
          "Returns whether this memory and `other`, a tensor or a buffer, have a byte in "
          "common.\n\n"
          "The gaps of a strided view do not count, so `t[::2]` and `t[1::2]` do not overlap.");

  module.def("allocate", [](PyDevice& device, size_t nbytes, bool zeroed) {
    PythonWaiter waiter;
    return PyView({device.core->allocate(nbytes, zeroed, waiter), {}, {}});
  });
  module.def("tensor_support", [](PyDevice& device, uint8_t dtype, int packing,
                                  std::vector<uint64_t> shape) {
    const auto [size, align] = device.core->tensor_support({DType(dtype), Packing(packing), shape});
    return std::pair(size, align);
  });
  module.def("native_tensor",
             [](PyDevice& device, const PyView& plain, int packing, std::vector<uint64_t> shape) {
               const View native = device.core->native_tensor(
                   plain, {plain.dtype.value(), Packing(packing), shape});
               return std::pair(PyView(native), native.buffer->tensor->resource_id);
             });
  module.def("read", [](PyDevice& device, const PyView& view, nb::handle to, bool ordered) {
    const Bytes host(to, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
    PythonWaiter waiter;
    device.core->read(view, host_data(host, view), ordered, waiter);
  });
  module.def("write", [](PyDevice& device, const PyView& view, nb::handle from, bool ordered) {
    const Bytes host(from);
    PythonWaiter waiter;
    return device.core->write(view, host_data(host, view), ordered, waiter);
  });
  module.def("check_write",
             [](PyDevice& device, const PyView& view) { device.core->check_write(view, true); });
}

}  // namespace ferrule::python
