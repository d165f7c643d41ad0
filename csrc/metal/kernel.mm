#include "metal/kernel.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

constexpr uint32_t kSimdWidth = 32;

Kernel::Kernel(const Compiler& compiler, id<MTLLibrary> library, const std::string& entry,
               const Signature& signature)
    : compiler_(compiler), descriptor_(Compiler::descriptor(library, entry)) {
  const auto [x, y, z] = signature.workgroup_size;
  // matmul2d needs this. A generated kernel that calls it has whole SIMD groups.
  if (signature.cooperative && (signature.native || x * y * z % kSimdWidth == 0)) {
    descriptor_.requiredThreadsPerThreadgroup = MTLSizeMake(x, y, z);
  }
  if (signature.cooperative && !signature.native) {
    // A cooperative kernel runs at only one threadgroup size. Without this hint, the compiler may
    // use so many registers that the pipeline's thread limit falls below that size.
    descriptor_.maxTotalThreadsPerThreadgroup = round_up(x * y * z, kSimdWidth);
  }
  state_ = compiler.pipeline(descriptor_);
  max_threads = static_cast<uint32_t>(state_.maxTotalThreadsPerThreadgroup);
  simd_width = static_cast<uint32_t>(state_.threadExecutionWidth);
  shared_bytes = static_cast<uint32_t>(state_.staticThreadgroupMemoryLength);
  if (signature.cooperative && simd_width != kSimdWidth) {
    fail(Errc::Compile, "Metal gave ", entry, " SIMD groups of ", simd_width,
         " threads, and the kernel language needs ", kSimdWidth, "; use another device");
  }
}

Kernel::~Kernel() {
  @autoreleasepool {
    descriptor_ = nil;
    state_ = nil;
  }
}

id<MTLComputePipelineState> Kernel::indirect_state(MemoryManager& manager) const {
  const std::lock_guard lock(mutex_);
  if (!tried_indirect_) {
    tried_indirect_ = true;
    descriptor_.supportIndirectCommandBuffers = MTL4IndirectCommandBufferSupportStateEnabled;
    try {
      id<MTLComputePipelineState> state = compiler_.pipeline(descriptor_);
      // Make the pipeline state resident: on Metal 3, others report crashes on M1 and M2 when only
      // an ICB refers to a pipeline state.
      if (state.supportIndirectCommandBuffers) indirect_.emplace(manager, state);
    } catch (const Error&) {
      // Some kernels do not compile with ICB support. Those kernels are dispatched directly.
    }
  }
  return indirect_ ? indirect_->get() : nil;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
