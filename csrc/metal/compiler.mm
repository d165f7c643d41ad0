#include "metal/compiler.h"

#include <mutex>

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

Compiler::Compiler(id<MTLDevice> device, MTL4CompilerDescriptor* descriptor) {
  NSError* error = nil;
  if (!descriptor) descriptor = [MTL4CompilerDescriptor new];
  compiler_ = [device newCompilerWithDescriptor:descriptor error:&error];
  require(compiler_, Errc::Unavailable, "a compiler", error);
}

std::shared_ptr<const Compiler> Compiler::shared(id<MTLDevice> device) {
  // Never destroyed, since a thread may open a device while the process exits.
  static auto& mutex = *new std::mutex;
  static auto& current = *new std::weak_ptr<const Compiler>;
  const std::lock_guard lock(mutex);
  std::shared_ptr<const Compiler> compiler = current.lock();
  if (!compiler) {
    compiler = std::make_shared<Compiler>(device);
    current = compiler;
  }
  return compiler;
}

id<MTLLibrary> Compiler::library(const std::string& source, bool fast_math) const {
  // Set the language version and both math options explicitly. The default version follows the SDK
  // that the Python executable was linked with, and the default math is not IEEE-safe.
  MTLCompileOptions* options = [MTLCompileOptions new];
  options.languageVersion = MTLLanguageVersion4_0;
  // `fast_math` means Relaxed, since MTLMathModeFast assumes that there is no infinity or NaN.
  options.mathMode = fast_math ? MTLMathModeRelaxed : MTLMathModeSafe;
  options.mathFloatingPointFunctions =
      fast_math ? MTLMathFloatingPointFunctionsFast : MTLMathFloatingPointFunctionsPrecise;

  MTL4LibraryDescriptor* descriptor = [MTL4LibraryDescriptor new];
  descriptor.source = to_ns(source);
  descriptor.options = options;
  if (!descriptor.source) fail(Errc::Compile, "Metal source must be UTF-8 text");

  NSError* error = nil;
  id<MTLLibrary> library = [compiler_ newLibraryWithDescriptor:descriptor error:&error];
  if (!library) fail(Errc::Compile, "Metal could not compile the kernel:\n", describe(error));
  return library;
}

id<MTLComputePipelineState> Compiler::pipeline(MTL4ComputePipelineDescriptor* descriptor) const {
  NSError* error = nil;
  id<MTLComputePipelineState> state = [compiler_ newComputePipelineStateWithDescriptor:descriptor
                                                                   compilerTaskOptions:nil
                                                                                 error:&error];
  return require(state, Errc::Compile, "a pipeline", error);
}

MTL4ComputePipelineDescriptor* Compiler::descriptor(id<MTLLibrary> library,
                                                    const std::string& entry) {
  MTL4LibraryFunctionDescriptor* function = [MTL4LibraryFunctionDescriptor new];
  function.library = library;
  function.name = to_ns(entry);
  MTL4ComputePipelineDescriptor* descriptor = [MTL4ComputePipelineDescriptor new];
  descriptor.computeFunctionDescriptor = function;
  return descriptor;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
