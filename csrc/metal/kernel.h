// A loaded kernel.
#pragma once

#include "core/seam/pipeline.h"
#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

inline constexpr uint32_t kSimdWidth = 32;

// Immutable. The constructor throws Compile.
class Kernel : public Executable {
 public:
  Kernel(id<MTLComputePipelineState> state, const std::string& entry, const Signature& signature);
  ~Kernel() override;

  static id<MTLComputePipelineState> state_of(const Pipeline& pipeline) {
    return static_cast<const Kernel*>(pipeline.executable)->state_;
  }

 private:
  id<MTLComputePipelineState> state_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
