// MTLTensors. Each lies over a buffer, so that the host can read it and the core can track it.
#pragma once

#include "core/seam/tensor.h"
#include "metal/memory_manager.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Each throws Unavailable if this macOS lacks the type.
TensorSupport support_for(id<MTLDevice> device, const TensorLayout& layout);
id<MTLTensor> new_tensor(const Memory& memory, size_t offset, const TensorLayout& layout);

class Tensor final : public NativeTensor {
 public:
  // Its buffer is resident already. Whether that suffices is not documented.
  Tensor(MemoryManager& manager, id<MTLTensor> tensor) : resident_(manager, tensor) {
    resource_id = tensor.gpuResourceID._impl;
  }

 private:
  const Resident<id<MTLTensor>> resident_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
