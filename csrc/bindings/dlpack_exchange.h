// DLPack's table of C functions, `__dlpack_c_exchange_api__`, which run no Python code.
#pragma once

#include <optional>

#include "bindings/dlpack_abi.h"
#include "bindings/interpreter.h"

namespace ferrule::python {

// The table in `capsule`, or null if that holds no table of our major version.
inline const dlpack::DLPackExchangeAPI* exchange_api(nb::handle capsule) {
  static constexpr char kName[] = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(capsule.ptr(), kName)) return nullptr;
  const auto* api =
      static_cast<const dlpack::DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return api->header.version.major == dlpack::kMajorVersion ? api : nullptr;
}

// The producer's current CUDA stream, which is never 0. Without one, a Python error is set.
inline std::optional<uintptr_t> current_stream(const dlpack::DLPackExchangeAPI& api,
                                               dlpack::DLDevice device) {
  static constexpr uintptr_t kLegacyStream = 1;  // the driver's handle for CUDA's null stream
  void* stream;
  if (api.current_work_stream(device.device_type, device.device_id, &stream)) return std::nullopt;
  return stream ? reinterpret_cast<uintptr_t>(stream) : kLegacyStream;
}

}  // namespace ferrule::python
