// A tensor as the core sees it: typed elements in a buffer, contiguous or strided.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/base/abi.h"
#include "core/base/dtype.h"
#include "core/seam/memory.h"

namespace ferrule {

// Where the elements of a view lie, if they are not contiguous in C order. It is worked out once,
// so that a dispatch only copies words. Everything here counts elements.
struct Strides {
  std::vector<uint64_t> by_axis;  // 0 for an axis whose extent is 1
  // The fewest axes that give the same elements in the same order, for a kernel's flat array.
  std::vector<Axis> merged;
  std::vector<Word> reciprocals;  // of the extents in `merged`
  uint64_t count;                 // of the elements
  uint64_t last;                  // the offset of the element that lies furthest
  bool overlap;                   // two of the elements are the same memory
};

// A tensor, or raw bytes if it has no dtype.
struct View : Span {
  std::optional<DType> dtype;
  std::vector<uint64_t> shape;
  std::shared_ptr<const Strides> strides = {};  // null if it is contiguous, as an empty view is

  // The elements of `parent`'s buffer that start `offset` bytes into `parent`, and lie
  // `byte_strides` apart. Throws if they pass its end.
  static View strided(const Span& parent, size_t offset, DType dtype, std::vector<uint64_t> shape,
                      std::span<const uint64_t> byte_strides);

  // The size of the elements alone, without the gaps between them.
  uint64_t element_bytes() const { return strides ? strides->count * info(*dtype).size : nbytes; }
  bool has_contiguous_rows() const {
    return !strides || shape.back() == 1 || strides->by_axis.back() == 1;
  }
  // Why nothing may write to the view, for a message; or null if the view can be written.
  const char* unwritable() const {
    if (buffer->read_only) return "read-only memory";
    return strides && strides->overlap ? "read-only, as its elements overlap like a broadcast's"
                                       : nullptr;
  }
};

}  // namespace ferrule
