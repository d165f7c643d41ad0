#include "core/record/view.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/number.h"

namespace ferrule {
namespace {

// Drops each axis of extent 1, and joins two neighbours if the outer steps just past the inner.
std::vector<Axis> merge(std::span<const Axis> axes) {
  std::vector<Axis> merged;
  for (const Axis& axis : axes) {
    if (axis.extent == 1) continue;
    if (!merged.empty() && merged.back().stride == Wide(axis.stride) * axis.extent) {
      merged.back() = {merged.back().extent * axis.extent, axis.stride};
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

// The bounding range's size in bytes. Throws if it is above `room`, or the elements' own size is
// 2^63 or more.
uint64_t checked_size(std::span<const uint64_t> shape, std::span<const uint64_t> byte_strides,
                      uint64_t element, Wide room) {
  Wide nbytes = element, element_bytes = element;
  for (size_t axis = 0; axis < shape.size() && nbytes <= room; ++axis) {
    if (shape[axis] > 1 && byte_strides[axis] % element) {
      fail(Errc::Bind, "axis ", axis, " has a stride of ", byte_strides[axis],
           " bytes; it must be a multiple of the element's size, ", element);
    }
    nbytes += Wide(shape[axis] - 1) * byte_strides[axis];
    if ((element_bytes *= shape[axis]) > INT64_MAX) {
      fail(Errc::Bind, "the view's elements take 2^63 bytes or more; use a smaller shape");
    }
  }
  if (nbytes <= room) return uint64_t(nbytes);
  fail(Errc::Bind, "a strided view passes the end of its buffer, which has ", Number::of(room),
       " bytes from the view's start; use a smaller shape, strides or offset");
}

}  // namespace

View View::strided(const Span& parent, size_t offset, DType dtype, std::vector<uint64_t> shape,
                   std::span<const uint64_t> byte_strides) {
  if (byte_strides.size() != shape.size()) {
    fail(Errc::Bind, byte_strides.size(), " strides were given for ", shape.size(), " axes");
  }
  View view{{parent.buffer, parent.offset + std::min(offset, parent.nbytes), 0}, dtype, shape};
  if (std::ranges::count(shape, 0)) return view;
  const uint64_t element = info(dtype).size;
  view.nbytes = checked_size(shape, byte_strides, element, Wide(parent.nbytes) - offset);

  std::vector<Axis> axes;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    axes.push_back({shape[axis], shape[axis] == 1 ? 0 : byte_strides[axis] / element});
  }
  std::vector<Axis> merged = merge(axes);
  if (merged.empty() || (merged.size() == 1 && merged[0].stride == 1)) return view;

  Strides strides{{}, merged, {}, 1, view.nbytes / element - 1, repeats_an_offset(merged)};
  for (const Axis& axis : axes) strides.by_axis.push_back(axis.stride);
  for (Axis& axis : merged) {
    strides.count *= axis.extent;
    strides.reciprocals.push_back(axis.extent <= INT32_MAX ? reciprocal(axis.extent) : 0);
    axis.stride *= element;
  }
  view.strides = std::make_shared<const Strides>(std::move(strides));
  merged.push_back({element, 1});
  if (Footprint bytes(std::move(merged)); !bytes.is_dense()) {
    view.footprint = std::make_shared<const Footprint>(std::move(bytes));
  }
  return view;
}

}  // namespace ferrule
