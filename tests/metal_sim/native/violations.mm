// Runs one submission that is correct except for the mistake named on the command line.
#import <Metal/Metal.h>
#include <unistd.h>

#include <string_view>

namespace {

constexpr const char* kSource = R"msl(
#include <metal_stdlib>
kernel void store(device uint* x [[buffer(0)]], constant uint& value [[buffer(1)]]) { *x = value; }
)msl";

id<MTLComputePipelineState> compile(id<MTLDevice> device, std::string_view mistake) {
  id<MTL4Compiler> compiler = [device newCompilerWithDescriptor:[MTL4CompilerDescriptor new]
                                                          error:nullptr];
  MTL4LibraryDescriptor* library = [MTL4LibraryDescriptor new];
  library.source = [NSString stringWithUTF8String:kSource];
  library.options = [MTLCompileOptions new];
  if (mistake != "default_language") library.options.languageVersion = MTLLanguageVersion4_0;
  library.options.mathMode = mistake == "relaxed_math" ? MTLMathModeRelaxed : MTLMathModeSafe;
  library.options.mathFloatingPointFunctions = MTLMathFloatingPointFunctionsPrecise;
  MTL4LibraryFunctionDescriptor* function = [MTL4LibraryFunctionDescriptor new];
  function.library = [compiler newLibraryWithDescriptor:library error:nullptr];
  function.name = [NSString stringWithUTF8String:"store"];
  MTL4ComputePipelineDescriptor* pipeline = [MTL4ComputePipelineDescriptor new];
  pipeline.computeFunctionDescriptor = function;
  return [compiler newComputePipelineStateWithDescriptor:pipeline
                                     compilerTaskOptions:nil
                                                   error:nullptr];
}

// Returns whether the kernel stored what the host gave it.
bool run(std::string_view mistake) {
  id<MTLDevice> device = MTLCreateSystemDefaultDevice();
  id<MTL4CommandQueue> queue = [device newMTL4CommandQueue];
  id<MTLComputePipelineState> state = compile(device, mistake);
  id<MTLBuffer> buffer = [device newBufferWithLength:32 options:MTLResourceStorageModeShared];
  auto* words = static_cast<uint32_t*>(buffer.contents);
  words[4] = 7;

  id<MTLResidencySet> set = [device newResidencySetWithDescriptor:[MTLResidencySetDescriptor new]
                                                            error:nullptr];
  if (mistake != "not_resident") [set addAllocation:buffer];
  id<MTLBuffer> alias = [device newBufferWithBytesNoCopy:words
                                                  length:getpagesize()
                                                 options:MTLResourceStorageModeShared
                                             deallocator:nullptr];
  [set addAllocation:alias];
  [set commit];
  [queue addResidencySet:set];

  MTL4ArgumentTableDescriptor* slots = [MTL4ArgumentTableDescriptor new];
  slots.maxBufferBindCount = 31;
  id<MTL4ArgumentTable> table = [device newArgumentTableWithDescriptor:slots error:nullptr];
  [table setAddress:buffer.gpuAddress atIndex:mistake == "slot_31" ? 31 : 0];
  id<MTLBuffer> constants = mistake == "unflushed_alias" ? alias : buffer;
  if (mistake != "unbound_slot") [table setAddress:constants.gpuAddress + 16 atIndex:1];

  id<MTL4CommandAllocator> allocator = [device newCommandAllocator];
  id<MTL4CommandBuffer> commands = [device newCommandBuffer];
  MTL4CommitOptions* options = [MTL4CommitOptions new];
  [commands beginCommandBufferWithAllocator:allocator];
  id<MTL4ComputeCommandEncoder> encoder = [commands computeCommandEncoder];
  [encoder barrierAfterQueueStages:MTLStageDispatch
                      beforeStages:MTLStageDispatch
                 visibilityOptions:MTL4VisibilityOptionDevice];
  [encoder setComputePipelineState:state];
  [encoder setArgumentTable:table];
  [encoder dispatchThreadgroups:MTLSizeMake(1, 1, 1)
          threadsPerThreadgroup:MTLSizeMake(mistake == "oversized_group" ? 33 : 32, 32, 1)];
  [encoder endEncoding];
  [commands endCommandBuffer];

  metal_sim_set("hold", 1);
  [queue commit:&commands count:1 options:options];
  if (mistake == "reset_in_flight") [allocator reset];
  if (mistake == "released_in_flight") allocator = nil;
  if (mistake == "reused_options") [queue commit:&commands count:1 options:options];
  if (mistake == "constant_overwritten") words[4] = 8;
  if (mistake == "evicted_in_flight") {
    [set removeAllocation:buffer];
    [set commit];
  }
  metal_sim_set("hold", 0);

  id<MTLSharedEvent> done = [device newSharedEvent];
  [queue signalEvent:done value:1];
  [done waitUntilSignaledValue:1 timeoutMS:60'000];
  [set removeAllocation:alias];
  if (mistake != "left_resident") [set removeAllocation:buffer];
  [set commit];
  return words[0] == 7;
}

}  // namespace

int main(int, char** arguments) {
  if (std::string_view(arguments[1]) == "no_pool") return run("") ? 0 : 1;
  @autoreleasepool {
    return run(arguments[1]) ? 0 : 1;
  }
}
