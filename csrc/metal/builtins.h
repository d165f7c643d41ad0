// The backend's own kernels: copies and fills that a blit cannot do, and moving a fault record.
#pragma once

#include "metal/compiler.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// The constants of `copy` and `fill`, at kBlockSlot. Both kernels are grid-stride loops, so a grid
// of any size covers the range.
struct ByteRange {
  uint64_t begin, end;  // byte offsets from the bound addresses
  uint64_t pattern;     // for `fill`: the value of every aligned 8-byte word
};

// Immutable. Compiled when the device opens; the constructor throws Compile.
struct Builtins {
  explicit Builtins(const Compiler& compiler);

  // Copies from slot 0 to slot 1, a byte at a time.
  id<MTLComputePipelineState> copy;
  // Fills slot 0, which must be 8-byte aligned, a word at a time.
  id<MTLComputePipelineState> fill;
  // Does nothing. For an encoder that needs some pipeline state or some dispatch.
  id<MTLComputePipelineState> idle;
  // Moves a fault record from slot 0 to slot 1, unless slot 1 has one already. Clears slot 0.
  id<MTLComputePipelineState> move_fault;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
