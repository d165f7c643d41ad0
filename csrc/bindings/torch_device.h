// One torch device's tensors, as one of our devices sees them. This reads them through DLPack's
// table of C functions, so nothing is linked with torch. ferrule/torch/_devices.py makes it.
#pragma once

#include "bindings/dlpack_exchange.h"
#include "bindings/objects.h"
#include "core/api/guest.h"

namespace ferrule::python {

// Where a tensor's bounding range lies. It owns nothing.
struct Place {
  void* buffer = nullptr;  // an MTLBuffer, or null if `begin` is an address
  uint64_t begin = 0;
  size_t nbytes = 0;  // 0 for an empty tensor, and for a number

  bool operator==(const Place&) const = default;
  bool overlaps(const Place& other) const {
    return begin < other.begin + other.nbytes && other.begin < begin + nbytes &&
           buffer == other.buffer && nbytes && other.nbytes;
  }
  Shared shared() const {
    return buffer ? Shared{buffer, begin} : Shared{reinterpret_cast<void*>(begin), 0};
  }
};

struct TorchTensor {
  Place place;
  DType dtype;
  // These point into the tensor, so they are valid only until Python code runs.
  std::span<const int64_t> shape, strides;
};

class TorchDevice {
 public:
  // The tensors are on DLPack's device (`type`, `index`). `explain(tensor)` words a refusal.
  TorchDevice(nb::handle device, nb::handle torch, nb::handle explain, int type, int index);

  nb::handle device() const { return device_; }
  // Starts a call, on torch's current stream. See Guest for the errors.
  Guest begin() const;

  bool is_parameter(nb::handle object) const { return object.type().is(parameter_type_); }
  bool is_tensor(nb::handle object) const {
    return is_parameter(object) || object.type().is(tensor_type_) ||
           PyType_IsSubtype(Py_TYPE(object.ptr()), (PyTypeObject*)tensor_type_.ptr());
  }
  // Raises BindError for a tensor that is on another device, has no ferrule dtype, or has no memory
  // of its own. `number` is the tensor's place among the arguments.
  TorchTensor read(nb::handle tensor, size_t number) const;
  // Raises BindError if torch keeps a negation beside the tensor's data. It may release the GIL.
  void refuse_negated(nb::handle tensor, size_t number) const;

 private:
  [[noreturn]] void refuse(nb::handle tensor, size_t number) const;

  nb::object device_, explain_, tensor_type_, parameter_type_, is_neg_;
  const dlpack::DLPackExchangeAPI* api_;
  dlpack::DLDevice place_;
};

}  // namespace ferrule::python
