// MTLTensors over a buffer.
#pragma once

#include "kernel_abi.h"
#include "resource.h"

namespace sim {

struct Tensor : Resource {
  Tensor() : Resource("a tensor") { needs_residency = !controls.lenient; }

  // The live tensor that has this resource id, or null.
  static std::shared_ptr<Tensor> with_id(uint64_t id);
  void release() override;

  uint64_t id = 0;
  std::shared_ptr<Storage> storage;
  TensorView view{};
};

MTLSizeAndAlign size_and_align(MTLTensorDescriptor* descriptor);
id<MTLTensor> new_tensor(SimBuffer* buffer, MTLTensorDescriptor* descriptor, size_t offset,
                         NSError** error);

}  // namespace sim
