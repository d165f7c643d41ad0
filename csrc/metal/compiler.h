// Compiles Metal Shading Language (MSL) source to pipeline states, with the system's compiler.
#pragma once

#include <string>

#include "core/seam/pipeline.h"
#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

// What a pipeline is told about its threadgroups. Zeros tell it nothing.
struct GroupHints {
  static GroupHints of(const Signature& signature);

  NSUInteger most_threads = 0;
  MTLSize required = {};  // only Metal 4 can be told this
};

// Thread-safe. Both methods throw Compile, with Metal's diagnostics.
//
// A subclass sets the language version and the math options explicitly. The default version follows
// the SDK that the Python executable was linked with, and the default math is not IEEE-safe.
// `fast_math` allows only approximate functions. Metal's relaxed mode would also reassociate our
// compensated sums, and is reported to fold NaN * 0.
class Compiler {
 public:
  virtual ~Compiler() = default;

  id<MTLLibrary> library(const std::string& source, bool fast_math = false) const;
  virtual id<MTLComputePipelineState> pipeline(id<MTLLibrary> library, const std::string& entry,
                                               const GroupHints& hints = {}) const = 0;

 private:
  virtual id<MTLLibrary> compile(NSString* source, bool fast_math, NSError** error) const = 0;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
