// DLPack capsules, versioned and legacy. ferrule/_runtime/dlpack.py decides what may cross.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/objects.h"

namespace ferrule::python {
namespace {

// The layouts of DLPack 1.x.
struct DLTensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char *kName = "dltensor", *kUsedName = "used_dltensor";
  DLTensor tensor;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char *kName = "dltensor_versioned", *kUsedName = "used_dltensor_versioned";
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  DLTensor tensor;
};

constexpr uint64_t kReadOnly = 1, kCopied = 2;
constexpr int kHost = 1, kMetal = 8;

template <class Managed>
void call_deleter(void* pointer) {
  auto* const managed = static_cast<Managed*>(pointer);
  if (managed->deleter) managed->deleter(managed);
}

// Its deleter touches nothing of Python's, so it may run on any thread, or after exit.
template <class Managed>
struct Exported {
  Managed managed = {};
  BufferRef buffer;
  std::vector<int64_t> shape, strides;
};

template <class Managed>
nb::object make_capsule(const View& view, DLTensor tensor, uint64_t flags) {
  auto owned = std::make_unique<Exported<Managed>>();
  owned->buffer = view.buffer;
  owned->shape.assign(view.shape.begin(), view.shape.end());
  owned->strides.resize(view.shape.size(), 1);
  for (size_t axis = view.shape.size(); axis-- > 1;) {
    owned->strides[axis - 1] = owned->strides[axis] * std::max<int64_t>(owned->shape[axis], 1);
  }
  tensor.ndim = int32_t(view.shape.size());
  tensor.shape = owned->shape.data();
  tensor.strides = owned->strides.data();
  Managed& managed = owned->managed;
  managed.tensor = tensor;
  managed.context = owned.get();
  managed.deleter = [](Managed* self) { delete static_cast<Exported<Managed>*>(self->context); };
  if constexpr (std::is_same_v<Managed, Versioned>) managed.major = 1, managed.flags = flags;
  PyObject* const capsule = PyCapsule_New(&managed, Managed::kName, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, Managed::kName)) return;  // a consumer took it
    call_deleter<Managed>(PyCapsule_GetPointer(self, Managed::kName));
    run_releases();
  });
  if (!capsule) throw nb::python_error();
  owned.release();
  return nb::steal(capsule);
}

nb::object export_view(PyDevice& owner, const PyView& view, uint8_t code, uint8_t bits,
                       std::optional<uintptr_t> stream, bool as_host, bool versioned, bool copied) {
  Device& device = *owner.core;
  PythonWaiter waiter;
  Shared shared = device.share(view, stream, waiter);
  if (as_host) shared = {view.buffer->memory.host, view.offset};
  const int type = as_host ? kHost : device.info().dlpack_type;
  // Some consumers drop the offset, so it is folded in wherever `data` is a plain pointer.
  if (type != kMetal) {
    shared = {view.nbytes ? static_cast<std::byte*>(shared.data) + shared.offset : nullptr, 0};
  }
  const DLTensor tensor{
      shared.data, type,         as_host ? 0 : device.info().ordinal, 0, code, bits, 1, nullptr,
      nullptr,     shared.offset};
  const uint64_t flags = (view.buffer->read_only ? kReadOnly : 0) | (copied ? kCopied : 0);
  return versioned ? make_capsule<Versioned>(view, tensor, flags)
                   : make_capsule<Legacy>(view, tensor, flags);
}

// For a consumer on the host, of memory that the host cannot address.
nb::object export_host_copy(PyDevice& owner, const PyView& view, uint8_t code, uint8_t bits,
                            bool versioned) {
  static constexpr std::align_val_t kAlignment{256};  // as DLPack asks
  struct HostBuffer : Buffer {
    ~HostBuffer() { operator delete(memory.host, kAlignment); }
  };
  const auto buffer = std::make_shared<HostBuffer>();
  buffer->memory.host = static_cast<std::byte*>(operator new(view.nbytes, kAlignment));
  PythonWaiter waiter;
  owner.core->read(view, buffer->memory.host, true, waiter);
  View copy = view;
  copy.buffer = buffer;
  const DLTensor tensor{
      view.nbytes ? buffer->memory.host : nullptr, kHost, 0, 0, code, bits, 1, nullptr, nullptr, 0};
  return versioned ? make_capsule<Versioned>(copy, tensor, kCopied)
                   : make_capsule<Legacy>(copy, tensor, kCopied);
}

// A producer's tensor, whose deleter runs once this and every buffer made from it are gone.
struct Foreign : RunsReleases {
  std::shared_ptr<void> owner;
  const DLTensor* tensor;
  bool read_only;
};

template <class Managed>
std::optional<Foreign> take(nb::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), Managed::kName)) return std::nullopt;
  auto* const managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  Foreign foreign{{}, released_later({call_deleter<Managed>, managed}), &managed->tensor, false};
  if constexpr (std::is_same_v<Managed, Versioned>) {
    if (managed->major != 1) {
      throw nb::buffer_error(
          concat("the producer speaks DLPack ", managed->major, ", and ferrule speaks 1").c_str());
    }
    foreign.read_only = managed->flags & kReadOnly;
  }
  return foreign;
}

void init_foreign(Foreign* self, nb::handle capsule) {
  refuse_if_forked();
  ensure_started(TaskThread::Callbacks);
  std::optional<Foreign> foreign = take<Versioned>(capsule);
  if (!foreign) foreign = take<Legacy>(capsule);
  if (!foreign) throw nb::buffer_error("this is not a DLPack capsule, or it was consumed already");
  new (self) Foreign(std::move(*foreign));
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

  nb::class_<Foreign>(module, "Foreign")
      .def("__init__", init_foreign, "capsule"_a)
      .def_prop_ro(
          "device",
          [](const Foreign& f) { return std::tuple(f.tensor->device_type, f.tensor->device_id); })
      .def_prop_ro("dtype",
                   [](const Foreign& f) {
                     return std::tuple(f.tensor->code, f.tensor->bits, f.tensor->lanes);
                   })
      .def_prop_ro("address",
                   [](const Foreign& f) {
                     return reinterpret_cast<uintptr_t>(f.tensor->data) + f.tensor->byte_offset;
                   })
      .def_prop_ro("shape", [](const Foreign& f) { return per_axis(*f.tensor, f.tensor->shape); })
      .def_prop_ro("strides",
                   [](const Foreign& f) { return per_axis(*f.tensor, f.tensor->strides); })
      .def(
          "attach",
          [](const Foreign& f, PyDevice& device, size_t nbytes, bool on_host) {
            if (!f.tensor->data) throw nb::buffer_error("the producer's tensor has no memory");
            const Shared memory{f.tensor->data, f.tensor->byte_offset};
            return PyView(
                {device.core->import(memory, on_host, nbytes, f.read_only, f.owner), {}, {}});
          },
          "device"_a, "nbytes"_a, "on_host"_a);
}

}  // namespace ferrule::python
