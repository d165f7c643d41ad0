// The live native tensors of one device, by resource id.
//
// A native tensor is a second Buffer over its parent buffer's memory, with Buffer::tensor set. So a
// binding keeps the native tensor alive like any buffer, and its hazards with plain views of the
// parent are found by address.
#pragma once

#include <mutex>
#include <unordered_map>

#include "core/record/argument.h"
#include "core/seam/tensor.h"

namespace ferrule {

// Thread-safe.
class TensorTable : public std::enable_shared_from_this<TensorTable> {
 public:
  // `plain` has exactly the tensor's bytes. The result is the same view of the second Buffer.
  View add(const View& plain, std::unique_ptr<NativeTensor> tensor);
  // The buffer is null if no live tensor has that id.
  View find(uint64_t id) const;

 private:
  struct Alias;

  mutable std::mutex mutex_;
  std::unordered_map<uint64_t, std::weak_ptr<const Alias>> live_;
};

// The native tensor that `span` is the whole of, or null.
inline const NativeTensor* native_tensor_of(const Span& span) {
  const NativeTensor* tensor = span.buffer->tensor;
  const bool whole =
      tensor && span.offset == tensor->offset && span.nbytes == tensor->layout.nbytes();
  return whole ? tensor : nullptr;
}

}  // namespace ferrule
