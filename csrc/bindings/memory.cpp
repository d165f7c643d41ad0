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

// The start of `host`, which must have exactly as many bytes as `view`.
std::byte* host_data(const Bytes& host, const View& view) {
  if (host.span().size() == view.nbytes) return host.span().data();
  fail(Errc::Bind, "the data has ", host.span().size(), " bytes, and the memory ", view.nbytes);
}

}  // namespace

void bind_memory(nb::module_& module) {
  with_cached_type(nb::class_<PyView>(module, "View", nb::is_weak_referenceable()))
      .def("__init__", init_view, "parent"_a, "offset"_a, "nbytes"_a, "dtype"_a.none(), "shape"_a)
      .def_prop_ro(
          "nbytes", [](const PyView& self) { return self.nbytes; }, "The size in bytes.")
      .def_prop_ro(
          "gpu_address", [](const PyView& self) { return self.address(); },
          "The address of the first byte, as this device's kernels see it.")
      .def_prop_ro(
          "read_only", [](const PyView& self) { return self.buffer->read_only; },
          "Whether writing is refused, as it is for read-only memory imported through DLPack.")
      .def(
          "overlaps", [](const PyView& self, const PyView& other) { return self.overlaps(other); },
          "other"_a, nb::sig("def overlaps(self, other: " FR_MEMORY ") -> bool"),
          "Returns whether this memory and `other`, a tensor or a buffer, have a byte in common.");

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
    device.core->write(view, host_data(host, view), ordered, waiter);
  });
}

}  // namespace ferrule::python
