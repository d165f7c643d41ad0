#include "metal/metal4/compiler.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

Metal4Compiler::Metal4Compiler(id<MTLDevice> device, MTL4CompilerDescriptor* descriptor) {
  NSError* error = nil;
  if (!descriptor) descriptor = [MTL4CompilerDescriptor new];
  compiler_ = [device newCompilerWithDescriptor:descriptor error:&error];
  require(compiler_, Errc::Unavailable, "a compiler", error);
}

std::shared_ptr<const Metal4Compiler> Metal4Compiler::shared(id<MTLDevice> device) {
  // Never destroyed, since a thread may open a device while the process exits.
  static auto& mutex = *new std::mutex;
  static auto& current = *new std::weak_ptr<const Metal4Compiler>;
  const std::lock_guard lock(mutex);
  std::shared_ptr<const Metal4Compiler> compiler = current.lock();
  if (!compiler) {
    compiler = std::make_shared<Metal4Compiler>(device);
    current = compiler;
  }
  return compiler;
}

id<MTLLibrary> Metal4Compiler::compile(NSString* source, bool fast_math, NSError** error) const {
  MTLCompileOptions* options = [MTLCompileOptions new];
  options.languageVersion = MTLLanguageVersion4_0;
  options.mathMode = MTLMathModeSafe;
  options.mathFloatingPointFunctions =
      fast_math ? MTLMathFloatingPointFunctionsFast : MTLMathFloatingPointFunctionsPrecise;
  MTL4LibraryDescriptor* descriptor = [MTL4LibraryDescriptor new];
  descriptor.source = source;
  descriptor.options = options;
  return [compiler_ newLibraryWithDescriptor:descriptor error:error];
}

MTL4ComputePipelineDescriptor* Metal4Compiler::descriptor(id<MTLLibrary> library,
                                                          const std::string& entry,
                                                          const GroupHints& hints) {
  MTL4LibraryFunctionDescriptor* function = [MTL4LibraryFunctionDescriptor new];
  function.library = library;
  function.name = to_ns(entry);
  MTL4ComputePipelineDescriptor* descriptor = [MTL4ComputePipelineDescriptor new];
  descriptor.computeFunctionDescriptor = function;
  descriptor.maxTotalThreadsPerThreadgroup = hints.most_threads;
  descriptor.requiredThreadsPerThreadgroup = hints.required;
  return descriptor;
}

id<MTLComputePipelineState> Metal4Compiler::build(MTL4ComputePipelineDescriptor* descriptor) const {
  NSError* error = nil;
  id<MTLComputePipelineState> state = [compiler_ newComputePipelineStateWithDescriptor:descriptor
                                                                   compilerTaskOptions:nil
                                                                                 error:&error];
  return require(state, Errc::Compile, "a pipeline", error);
}

Metal4Kernel::~Metal4Kernel() {
  @autoreleasepool {
    descriptor_ = nil;
  }
}

id<MTLComputePipelineState> Metal4Kernel::indirect_state(MemoryManager& manager) const {
  const std::lock_guard lock(mutex_);
  if (!tried_indirect_) {
    tried_indirect_ = true;
    descriptor_.supportIndirectCommandBuffers = MTL4IndirectCommandBufferSupportStateEnabled;
    try {
      id<MTLComputePipelineState> state = compiler_.build(descriptor_);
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
