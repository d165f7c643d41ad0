// Libraries and pipelines. msl/compile.py turns MSL into a shared object for the host.
#pragma once

#include <set>

#include "kernel_abi.h"
#include "resource.h"

namespace sim {

struct Pipeline : Resource {
  Pipeline() : Resource("a pipeline") {}

  size_t static_bytes() const {
    return static_cast<size_t>(kernel->static_end - kernel->static_begin);
  }

  const Kernel* kernel = nullptr;
  NSUInteger max_threads = 0;
  MTLSize required_group{};
  bool supports_icbs = false;
};

// MTLDevice's own compiler, which the classic path uses.
id<MTLLibrary> new_classic_library(NSString* source, MTLCompileOptions* options, NSError** error);
id<MTLComputePipelineState> new_classic_pipeline(MTLComputePipelineDescriptor* descriptor,
                                                 NSError** error);

}  // namespace sim

@interface SimPipeline : SimResource <MTLComputePipelineState>
@end

// The stand-in's archives hold no code, only a key for each pipeline.
@interface SimSerializer : NSObject <MTL4PipelineDataSetSerializer> {
 @public
  std::set<std::string> keys;
}
@end

@interface SimArchive : NSObject <MTL4Archive> {
 @public
  std::set<std::string> keys;
}
@end

@interface SimCompiler : NSObject <MTL4Compiler> {
 @public
  sim::Strong<SimSerializer*> serializer;
}
@end
