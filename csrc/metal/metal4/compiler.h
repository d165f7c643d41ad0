// Metal 4's compiler, at language 4.0, and the kernels that it makes.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "metal/compiler.h"
#include "metal/kernel.h"
#include "metal/metal4/residency.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// The constructor throws Unavailable.
class Metal4Compiler final : public Compiler {
 public:
  explicit Metal4Compiler(id<MTLDevice> device, MTL4CompilerDescriptor* descriptor = nil);

  // The compiler that all Devices of the process share. Another project reports heap corruption
  // when several MTL4Compilers are in use at once.
  static std::shared_ptr<const Metal4Compiler> shared(id<MTLDevice> device);

  static MTL4ComputePipelineDescriptor* descriptor(id<MTLLibrary> library, const std::string& entry,
                                                   const GroupHints& hints = {});
  id<MTLComputePipelineState> build(MTL4ComputePipelineDescriptor* descriptor) const;

  id<MTLComputePipelineState> pipeline(id<MTLLibrary> library, const std::string& entry,
                                       const GroupHints& hints = {}) const override {
    return build(descriptor(library, entry, hints));
  }

 private:
  id<MTLLibrary> compile(NSString* source, bool fast_math, NSError** error) const override;

  id<MTL4Compiler> compiler_;
};

// A kernel that can also have a pipeline state for indirect command buffers (ICBs). Thread-safe.
// The compiler and the MemoryManager must outlive it.
class Metal4Kernel final : public Kernel {
 public:
  Metal4Kernel(const Metal4Compiler& compiler, MTL4ComputePipelineDescriptor* descriptor,
               const std::string& entry, const Signature& signature)
      : Kernel(compiler.build(descriptor), entry, signature),
        compiler_(compiler),
        descriptor_(descriptor) {}
  ~Metal4Kernel() override;

  static const Metal4Kernel& of(const Pipeline& pipeline) {
    return *static_cast<const Metal4Kernel*>(pipeline.executable);
  }

  // The pipeline state with ICB support, or nil if Metal cannot build it. It is compiled at the
  // first call, since most kernels are never put in an ICB.
  id<MTLComputePipelineState> indirect_state(MemoryManager& manager) const;

 private:
  const Metal4Compiler& compiler_;
  MTL4ComputePipelineDescriptor* descriptor_;

  mutable std::mutex mutex_;
  mutable bool tried_indirect_ = false;
  mutable std::optional<Resident<id<MTLComputePipelineState>>> indirect_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
