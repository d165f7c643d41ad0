// The backend's own kernels: copies and fills that no blit does, and moving a fault record.
#pragma once

#include "metal/compiler.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

// The constants of every builtin, at kBlockSlot.
struct BuiltinArgs {
  uint64_t source, destination;  // GPU addresses
  uint64_t nbytes = 0;
  uint64_t pattern = 0;  // for `fill`: the value of every aligned 8-byte word
};

// Immutable. Compiled when the device opens; the constructor throws Compile.
struct Builtins {
  static constexpr uint64_t kBytesPerThread = 16;

  explicit Builtins(const Compiler& compiler);

  // Both are grid-stride loops, so a grid of any size covers the range.
  id<MTLComputePipelineState> copy, fill;
  // Does nothing. For an encoder that needs some pipeline state or some dispatch.
  id<MTLComputePipelineState> idle;
  // Moves a fault record, unless the destination has one already. Clears the source.
  id<MTLComputePipelineState> move_fault;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
