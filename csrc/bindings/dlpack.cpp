// Makes and consumes DLPack capsules, both versioned and legacy. ferrule/_runtime/dlpack.py checks
// which tensors can be shared.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/dlpack_exchange.h"
#include "bindings/objects.h"

namespace ferrule::python {
namespace {

using dlpack::DLTensor;
using Legacy = dlpack::DLManagedTensor;
using Versioned = dlpack::DLManagedTensorVersioned;

template <class Managed>
constexpr bool kIsVersioned = std::is_same_v<Managed, Versioned>;

// A consumer takes ownership of a capsule's tensor by renaming the capsule from the first of these
// names to the second.
template <class Managed>
constexpr const char* kCapsuleName = kIsVersioned<Managed> ? "dltensor_versioned" : "dltensor";
template <class Managed>
constexpr const char* kUsedCapsuleName =
    kIsVersioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

template <class Managed>
void call_deleter(void* pointer) {
  auto* const managed = static_cast<Managed*>(pointer);
  if (managed->deleter) managed->deleter(managed);
}

// What an exported tensor owns. It holds no Python object, so the consumer may call the deleter on
// any thread, or after the interpreter has exited.
template <class Managed>
struct Exported {
  Managed managed = {};
  BufferRef buffer;
  std::vector<int64_t> shape, strides;
};

// Fills in the shape and strides of `tensor` from `view`. A legacy capsule has no room for `flags`.
template <class Managed>
nb::object make_capsule(const View& view, DLTensor tensor, uint64_t flags) {
  auto owned = std::make_unique<Exported<Managed>>();
  owned->buffer = view.buffer;
  owned->shape.assign(view.shape.begin(), view.shape.end());
  owned->strides.resize(view.shape.size(), 1);
  for (size_t axis = view.shape.size(); axis-- > 1;) {
    owned->strides[axis - 1] = owned->strides[axis] * std::max<int64_t>(owned->shape[axis], 1);
  }
  for (size_t axis = 0; view.strides && axis < view.shape.size(); ++axis) {
    if (view.shape[axis] > 1) owned->strides[axis] = view.strides->by_axis[axis];
  }
  tensor.ndim = int32_t(view.shape.size());
  tensor.shape = owned->shape.data();
  tensor.strides = owned->strides.data();
  Managed& managed = owned->managed;
  managed.dl_tensor = tensor;
  managed.manager_ctx = owned.get();
  managed.deleter = [](Managed* self) {
    delete static_cast<Exported<Managed>*>(self->manager_ctx);
  };
  if constexpr (kIsVersioned<Managed>) {
    managed.version.major = dlpack::kMajorVersion;
    managed.flags = flags;
  }
  PyObject* const capsule = PyCapsule_New(&managed, kCapsuleName<Managed>, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, kCapsuleName<Managed>)) return;  // a consumer owns the tensor
    call_deleter<Managed>(PyCapsule_GetPointer(self, kCapsuleName<Managed>));
    run_releases();
  });
  if (!capsule) throw nb::python_error();
  owned.release();
  return nb::steal(capsule);
}

// Shares the view's own memory. `stream` is as for Device::share. With `as_host`, memory that the
// host can address is presented as a CPU tensor.
nb::object export_view(PyDevice& owner, const PyView& view, uint8_t code, uint8_t bits,
                       std::optional<uintptr_t> stream, bool as_host, bool versioned, bool copied) {
  Device& device = *owner.core;
  PythonWaiter waiter;
  Shared shared = device.share(view, stream, waiter);
  if (as_host) shared = {view.buffer->memory.host, view.offset};
  DLTensor tensor = {};
  tensor.dtype = {code, bits, 1};
  tensor.device = {dlpack::kDLCPU, 0};
  if (!as_host) tensor.device = {device.info().dlpack_type, device.info().ordinal};
  if (tensor.device.device_type == dlpack::kDLMetal) {
    tensor.data = shared.data;
    tensor.byte_offset = shared.offset;
  } else if (view.nbytes) {
    // Some consumers ignore `byte_offset`, so the offset goes into the pointer.
    tensor.data = static_cast<std::byte*>(shared.data) + shared.offset;
  }
  const uint64_t flags =
      (view.unwritable() ? dlpack::kReadOnly : 0) | (copied ? dlpack::kIsCopied : 0);
  return versioned ? make_capsule<Versioned>(view, tensor, flags)
                   : make_capsule<Legacy>(view, tensor, flags);
}

// Exports a copy in host memory, for a CPU consumer of a tensor that the host cannot address.
nb::object export_host_copy(PyDevice& owner, const PyView& view, uint8_t code, uint8_t bits,
                            bool versioned) {
  static constexpr std::align_val_t kAlignment{256};  // as DLPack asks
  struct HostBuffer : Buffer {
    ~HostBuffer() { operator delete(memory.host, kAlignment); }
  };
  const auto buffer = std::make_shared<HostBuffer>();
  buffer->memory.host = static_cast<std::byte*>(operator new(view.element_bytes(), kAlignment));
  PythonWaiter waiter;
  owner.core->read(view, buffer->memory.host, true, waiter);
  const View copy{{buffer, 0, view.element_bytes()}, view.dtype, view.shape};
  DLTensor tensor = {};
  tensor.data = view.nbytes ? buffer->memory.host : nullptr;
  tensor.device = {dlpack::kDLCPU, 0};
  tensor.dtype = {code, bits, 1};
  return versioned ? make_capsule<Versioned>(copy, tensor, dlpack::kIsCopied)
                   : make_capsule<Legacy>(copy, tensor, dlpack::kIsCopied);
}

// A tensor that was imported from another library. The producer's deleter runs once this object and
// every buffer that `attach` made from it are gone.
struct Foreign : RunsReleases {
  std::shared_ptr<void> owner;
  const DLTensor* tensor;
  bool read_only;
  // The producer's CUDA stream, unless `__dlpack__` has ordered our stream after that one.
  std::optional<uintptr_t> stream = {};
};

template <class Managed>
Foreign own(Managed* managed) {
  Foreign foreign{{}, released_later({call_deleter<Managed>, managed}), &managed->dl_tensor, false};
  if constexpr (kIsVersioned<Managed>) {
    if (managed->version.major != dlpack::kMajorVersion) {
      throw nb::buffer_error(
          concat("the producer speaks DLPack ", managed->version.major, ", and ferrule speaks 1")
              .c_str());
    }
    foreign.read_only = managed->flags & dlpack::kReadOnly;
  }
  return foreign;
}

// Takes ownership of the capsule's tensor, or returns nothing if it is not an unused `Managed`.
template <class Managed>
std::optional<Foreign> take(nb::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), kCapsuleName<Managed>)) return std::nullopt;
  void* const managed = PyCapsule_GetPointer(capsule.ptr(), kCapsuleName<Managed>);
  PyCapsule_SetName(capsule.ptr(), kUsedCapsuleName<Managed>);
  return own(static_cast<Managed*>(managed));
}

void init_foreign(Foreign* self, nb::handle capsule) {
  refuse_if_forked();
  ensure_started(TaskThread::Callbacks);
  std::optional<Foreign> foreign = take<Versioned>(capsule);
  if (!foreign) foreign = take<Legacy>(capsule);
  if (!foreign) throw nb::buffer_error("this is not a DLPack capsule, or it was consumed already");
  new (self) Foreign(std::move(*foreign));
}

// Imports `array` through its type's `__dlpack_c_exchange_api__`, which runs no Python code.
// Returns nothing if that fails, so that `__dlpack__` can word the error.
std::optional<Foreign> exchange(nb::handle array, nb::handle table) {
  refuse_if_forked();
  ensure_started(TaskThread::Callbacks);
  const dlpack::DLPackExchangeAPI* api = exchange_api(table);
  if (!api) return std::nullopt;
  if (Versioned* managed; api->managed_tensor_from_py_object_no_sync(array.ptr(), &managed) == 0) {
    Foreign foreign = own(managed);
    const dlpack::DLDevice device = foreign.tensor->device;
    if (device.device_type == dlpack::kDLCPU) return foreign;
    if (device.device_type == dlpack::kDLCUDA) foreign.stream = current_stream(*api, device);
    if (foreign.stream) return foreign;
  }
  PyErr_Clear();
  return std::nullopt;
}

bool is_contiguous(const DLTensor& tensor) {
  uint64_t stride = 1;
  for (int axis = tensor.ndim; tensor.strides && axis-- > 0; stride *= tensor.shape[axis]) {
    if (tensor.shape[axis] > 1 && uint64_t(tensor.strides[axis]) != stride) return false;
  }
  return true;
}

std::optional<std::vector<int64_t>> per_axis(const DLTensor& tensor, const int64_t* values) {
  if (!values || tensor.ndim < 0) return std::nullopt;
  return std::vector(values, values + tensor.ndim);
}

}  // namespace

void bind_dlpack(nb::module_& module) {
  module.def("export_view", export_view, "device"_a, "view"_a, "code"_a, "bits"_a,
             "stream"_a.none(), "as_host"_a, "versioned"_a, "copied"_a);
  module.def("export_host_copy", export_host_copy, "device"_a, "view"_a, "code"_a, "bits"_a,
             "versioned"_a);
  module.def(
      "share",
      [](PyDevice& device, const PyView& view, uintptr_t stream) {
        PythonWaiter waiter;
        device.core->share(view, stream, waiter);
      },
      "device"_a, "view"_a, "stream"_a);

  module.def("exchange", exchange, "array"_a, "table"_a);
  nb::class_<Foreign>(module, "Foreign")
      .def("__init__", init_foreign, "capsule"_a)
      .def_prop_ro("device",
                   [](const Foreign& f) {
                     return std::tuple(f.tensor->device.device_type, f.tensor->device.device_id);
                   })
      .def_prop_ro("dtype",
                   [](const Foreign& f) {
                     return std::tuple(f.tensor->dtype.code, f.tensor->dtype.bits,
                                       f.tensor->dtype.lanes);
                   })
      .def_prop_ro("address",
                   [](const Foreign& f) {
                     return reinterpret_cast<uintptr_t>(f.tensor->data) + f.tensor->byte_offset;
                   })
      .def_prop_ro("shape", [](const Foreign& f) { return per_axis(*f.tensor, f.tensor->shape); })
      .def_prop_ro("is_contiguous", [](const Foreign& f) { return is_contiguous(*f.tensor); })
      .def_prop_ro("strides",
                   [](const Foreign& f) { return per_axis(*f.tensor, f.tensor->strides); })
      .def(
          "attach",
          [](const Foreign& f, PyDevice& device, size_t nbytes, bool on_host) {
            if (!f.tensor->data) throw nb::buffer_error("the producer's tensor has no memory");
            const Shared memory{f.tensor->data, f.tensor->byte_offset};
            return PyView(
                {device.core->import(memory, on_host, nbytes, f.read_only, f.owner, f.stream),
                 {},
                 {}});
          },
          "device"_a, "nbytes"_a, "on_host"_a);
}

}  // namespace ferrule::python
