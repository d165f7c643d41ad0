#include "metal/compiler.h"

#include "metal/kernel.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

GroupHints GroupHints::of(const Signature& signature) {
  GroupHints hints;
  if (!signature.cooperative) return hints;
  const auto [x, y, z] = signature.workgroup_size;
  // matmul2d needs this. A generated kernel that calls it has whole SIMD groups.
  if (signature.native || x * y * z % kSimdWidth == 0) hints.required = MTLSizeMake(x, y, z);
  // A cooperative kernel runs at only one threadgroup size. Without this hint, the compiler may use
  // so many registers that the pipeline's thread limit falls below that size.
  if (!signature.native) hints.most_threads = round_up(x * y * z, kSimdWidth);
  return hints;
}

id<MTLLibrary> Compiler::library(const std::string& source, bool fast_math) const {
  NSString* text = to_ns(source);
  if (!text) fail(Errc::Compile, "Metal source must be UTF-8 text");
  NSError* error = nil;
  id<MTLLibrary> library = compile(text, fast_math, &error);
  if (!library) fail(Errc::Compile, "Metal could not compile the kernel:\n", describe(error));
  return library;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
