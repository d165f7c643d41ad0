#include "metal/kernel.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

Kernel::Kernel(id<MTLComputePipelineState> state, const std::string& entry,
               const Signature& signature)
    : state_(state) {
  max_threads = static_cast<uint32_t>(state.maxTotalThreadsPerThreadgroup);
  simd_width = static_cast<uint32_t>(state.threadExecutionWidth);
  shared_bytes = static_cast<uint32_t>(state.staticThreadgroupMemoryLength);
  if (signature.cooperative && simd_width != kSimdWidth) {
    fail(Errc::Compile, "Metal gave ", entry, " SIMD groups of ", simd_width,
         " threads, and the kernel language needs ", kSimdWidth, "; use another device");
  }
}

Kernel::~Kernel() {
  @autoreleasepool {
    state_ = nil;
  }
}

API_AVAILABLE_END
}  // namespace ferrule::metal
