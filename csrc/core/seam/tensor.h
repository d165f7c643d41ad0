// A native tensor: a backend's own description of some bytes of a buffer. On Metal, an MTLTensor.
#pragma once

#include <functional>
#include <numeric>
#include <vector>

#include "core/base/dtype.h"

namespace ferrule {

// Always dense, with axes in NumPy's order.
struct TensorLayout {
  DType dtype;  // u8 if it is packed
  Packing packing;
  std::vector<uint64_t> shape;  // in elements; its rank is 1 to 16, and no extent is 0

  uint64_t nbytes() const {
    const uint64_t count = std::reduce(shape.begin(), shape.end(), uint64_t{1}, std::multiplies());
    return packing == Packing::Int4 ? count / 2 : count * info(dtype).size;
  }
  bool operator==(const TensorLayout&) const = default;
};

// The room that a tensor takes in a buffer, and what its address must be a multiple of.
struct TensorSupport {
  uint64_t size, align;
};

// A backend that has tensor objects derives its own type from this.
struct NativeTensor {
  virtual ~NativeTensor() = default;

  uint64_t resource_id = 0;  // not 0, and unique among the process's live tensors of that backend
  TensorLayout layout = {};
  size_t offset = 0;  // in its buffer
};

}  // namespace ferrule
