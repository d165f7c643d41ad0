#include "cpu/debug/arrays.h"

#include <algorithm>
#include <bit>

namespace ferrule::cpu::debug {
namespace {

// The elements from the start of a parameter's view to its end, gaps included. `words` are the
// parameter's own, as core/base/abi.h lays them out.
uint64_t span_of(const Parameter& parameter, const Word* words) {
  const uint64_t length = words[1];
  if (!parameter.strides || !length) return length;
  const bool is_flat = parameter.rank == 1;
  const Word* const strides = words + 2 + (is_flat ? 0 : parameter.rank);
  uint64_t span = 1, first_extent = length;
  for (size_t axis = 1; axis < parameter.strides; ++axis) {
    const uint64_t extent = is_flat ? strides[parameter.strides + 2 * (axis - 1)] : words[2 + axis];
    span += (extent - 1) * strides[axis];
    first_extent /= extent;
  }
  return span + (first_extent - 1) * strides[0];
}

void bind_parameter(BoundArray& array, const Parameter& parameter, const Word* block) {
  const Word* const words = block + parameter.word;
  array.length = words[1];
  array.extents = {array.length};
  if (parameter.rank > 1) array.extents.assign(words + 2, words + 2 + parameter.rank);
  array.start = words[0];
  array.end = array.start + span_of(parameter, words) * array.info->itemsize;
}

void allocate_scratch(BoundArray& array, const Word* block, uint32_t threads) {
  const DebugArray& info = *array.info;
  const bool is_local = info.space == DebugArray::Space::Local;
  array.extents = info.extents;
  if (info.extents.empty()) array.extents = {block[info.word] / info.itemsize};
  array.length = 1;
  for (uint64_t extent : array.extents) array.length *= extent;
  const uint64_t elements = array.length * (is_local ? threads : 1);
  array.storage.resize(elements * info.itemsize / sizeof(Word) + 1);
  if (is_local) array.taints.resize(elements);
  array.start = reinterpret_cast<uintptr_t>(array.storage.data());
  array.end = array.start + array.length * info.itemsize;
  array.is_tracked = array.cells.per_group = !is_local;
}

// Decides which tensors are tracked. Those that overlap get cells of one size, which is small
// enough that no cell lies partly inside an element.
void find_overlaps(std::vector<BoundArray>& arrays) {
  std::vector<BoundArray*> overlapping;
  uint64_t boundaries = 0;
  for (BoundArray& array : arrays) {
    if (array.info->space != DebugArray::Space::Global) continue;
    array.is_tracked = array.info->is_written;
    for (const BoundArray& other : arrays) {
      if (&other == &array || other.start >= array.end || array.start >= other.end) continue;
      if (!array.info->is_written && !other.info->is_written) continue;
      array.is_tracked = true;
      overlapping.push_back(&array);
      boundaries |= array.start | array.info->itemsize;
      break;
    }
  }
  for (BoundArray* array : overlapping) array->cells.shift = std::countr_zero(boundaries);
}

}  // namespace

std::vector<BoundArray> bind_arrays(const Signature& signature, const Word* block,
                                    uint32_t threads) {
  std::vector<BoundArray> arrays(signature.debug->arrays.size());
  for (size_t n = 0; n < arrays.size(); ++n) {
    const DebugArray& info = signature.debug->arrays[n];
    arrays[n].info = &info;
    arrays[n].cells.shift = std::countr_zero(info.itemsize);
    if (info.space == DebugArray::Space::Global) {
      bind_parameter(arrays[n], signature.parameters[info.slot], block);
    } else {
      allocate_scratch(arrays[n], block, threads);
    }
  }
  find_overlaps(arrays);
  return arrays;
}

}  // namespace ferrule::cpu::debug
