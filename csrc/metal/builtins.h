// The backend's own kernels: what a blit cannot do, and the hand-over of fault records.
#pragma once

#include "metal/compiler.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// What `copy` and `fill` take in kBlockSlot. They stride, so a grid of any size covers the range.
struct ByteRange {
  uint64_t begin, end;
  uint64_t pattern;  // of a fill: the eight bytes of each aligned word
};

struct Builtins {
  explicit Builtins(const Compiler& compiler);

  id<MTLComputePipelineState> copy;        // from slot 0 to slot 1, a byte to a thread
  id<MTLComputePipelineState> fill;        // slot 0, which is 8-byte aligned, a word to a thread
  id<MTLComputePipelineState> idle;        // does nothing
  id<MTLComputePipelineState> move_fault;  // from slot 0, which it clears, to slot 1
};

API_AVAILABLE_END
}  // namespace ferrule::metal
