// Compiles Metal Shading Language (MSL) source to pipeline states, with the system's MTL4Compiler.
#pragma once

#include <memory>
#include <string>

#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Thread-safe. The constructor throws Unavailable. `library` and `pipeline` throw Compile, with
// Metal's diagnostics.
class Compiler {
 public:
  explicit Compiler(id<MTLDevice> device, MTL4CompilerDescriptor* descriptor = nil);

  // The compiler that all Devices of the process share. Another project reports heap corruption
  // when several MTL4Compilers are in use at once.
  static std::shared_ptr<const Compiler> shared(id<MTLDevice> device);

  id<MTLLibrary> library(const std::string& source, bool fast_math = false) const;
  id<MTLComputePipelineState> pipeline(MTL4ComputePipelineDescriptor* descriptor) const;
  id<MTLComputePipelineState> pipeline(id<MTLLibrary> library, const std::string& entry) const {
    return pipeline(descriptor(library, entry));
  }

  static MTL4ComputePipelineDescriptor* descriptor(id<MTLLibrary> library,
                                                   const std::string& entry);

 private:
  id<MTL4Compiler> compiler_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
