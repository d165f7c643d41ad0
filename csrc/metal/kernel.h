// A loaded kernel: its pipeline state, and a second one for indirect command buffers (ICBs).
#pragma once

#include <mutex>
#include <optional>

#include "core/seam/pipeline.h"
#include "metal/compiler.h"
#include "metal/memory_manager.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Thread-safe. The constructor throws Compile. The Compiler and the MemoryManager must outlive it.
class Kernel final : public Executable {
 public:
  Kernel(const Compiler& compiler, id<MTLLibrary> library, const std::string& entry,
         const Signature& signature);
  ~Kernel() override;

  static const Kernel& of(const Pipeline& pipeline) {
    return *static_cast<const Kernel*>(pipeline.executable);
  }

  id<MTLComputePipelineState> state() const { return state_; }
  // The pipeline state with ICB support, or nil if Metal cannot build it. It is compiled at the
  // first call, since most kernels are never put in an ICB.
  id<MTLComputePipelineState> indirect_state(MemoryManager& manager) const;

 private:
  const Compiler& compiler_;
  MTL4ComputePipelineDescriptor* descriptor_;
  id<MTLComputePipelineState> state_;

  mutable std::mutex mutex_;
  mutable bool tried_indirect_ = false;
  mutable std::optional<Resident<id<MTLComputePipelineState>>> indirect_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
