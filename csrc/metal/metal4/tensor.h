// Native tensors. Each MTLTensor is a view of an MTLBuffer, so that the host can read its bytes and
// the core can track its hazards.
#pragma once

#include "core/seam/tensor.h"
#include "metal/metal4/residency.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Both throw Unavailable if this macOS lacks the element type. `new_tensor` also does if Metal
// refuses the tensor.
TensorSupport support_for(id<MTLDevice> device, const TensorLayout& layout);
id<MTLTensor> new_tensor(const Memory& memory, size_t offset, const TensorLayout& layout);

// Keeps an MTLTensor alive and resident. The core destroys it before releasing its buffer.
class Tensor final : public NativeTensor {
 public:
  // Apple does not document whether a resident buffer is enough, so add the tensor too.
  Tensor(MemoryManager& manager, id<MTLTensor> tensor) : resident_(manager, tensor) {
    resource_id = tensor.gpuResourceID._impl;
  }

 private:
  const Resident<id<MTLTensor>> resident_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
