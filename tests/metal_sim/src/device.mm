// The device: its limits, which are those of an M-series GPU, and its factories.
#include <fstream>

#include "classic.h"
#include "compiler.h"
#include "indirect.h"
#include "queue.h"
#include "tensor.h"

using sim::refused;

@interface SimDevice : NSObject <MTLDevice>
@end

@implementation SimDevice

- (NSString*)name {
  return sim::to_ns("Metal stand-in (not Apple hardware)");
}

- (BOOL)supportsFamily:(MTLGPUFamily)family {
  return family == MTLGPUFamilyMetal4 && sim::controls.has_metal4;
}

- (BOOL)hasUnifiedMemory {
  return sim::controls.unified_memory != 0;
}

- (void)requireMetal4 {
  sim::require(sim::controls.macos >= 2600 && sim::controls.has_metal4, "there is no Metal 4 here");
}

- (MTLSize)maxThreadsPerThreadgroup {
  return MTLSizeMake(sim::kMaxThreads, sim::kMaxThreads, sim::kMaxThreads);
}

- (NSUInteger)maxThreadgroupMemoryLength {
  return sim::kThreadgroupBytes;
}

- (uint64_t)recommendedMaxWorkingSetSize {
  return static_cast<uint64_t>(sim::controls.memory_mib) << 20;
}

- (NSUInteger)maxBufferLength {
  return self.recommendedMaxWorkingSetSize / 4 * 3;
}

- (NSUInteger)currentAllocatedSize {
  return sim::Storage::allocated_bytes();
}

- (void)checkLength:(NSUInteger)length options:(MTLResourceOptions)options {
  sim::require(length > 0 && length <= self.maxBufferLength, "a buffer of ", length,
               " bytes is empty or above maxBufferLength");
  sim::require(
      !(options & ~(MTLResourceHazardTrackingModeUntracked | MTLResourceStorageModePrivate)),
      "Apple silicon has only shared and private storage");
}

- (id<MTLBuffer>)newBufferWithLength:(NSUInteger)length options:(MTLResourceOptions)options {
  [self checkLength:length options:options];
  SimBuffer* buffer = refused() ? nil : [SimBuffer newWithLength:length];
  if (buffer) buffer->options = options;
  return buffer;
}

- (id<MTLBuffer>)newBufferWithBytesNoCopy:(void*)pointer
                                   length:(NSUInteger)length
                                  options:(MTLResourceOptions)options
                              deallocator:(void (^)(void*, NSUInteger))deallocator {
  [self checkLength:length options:options];
  sim::require(!deallocator, "the stand-in has no deallocators");
  SimBuffer* buffer = refused() ? nil : [SimBuffer newWithBytes:pointer length:length];
  if (buffer) buffer->options = options;
  return buffer;
}

- (id<MTLResidencySet>)newResidencySetWithDescriptor:(MTLResidencySetDescriptor*)descriptor
                                               error:(NSError**)error {
  [self requireMetal4];
  return refused(error) ? nil : [SimResidencySet new];
}

- (MTLSizeAndAlign)tensorSizeAndAlignWithDescriptor:(MTLTensorDescriptor*)descriptor {
  [self requireMetal4];
  return sim::size_and_align(descriptor);
}

- (id<MTLIndirectCommandBuffer>)newIndirectCommandBufferWithDescriptor:
                                    (MTLIndirectCommandBufferDescriptor*)descriptor
                                                       maxCommandCount:(NSUInteger)count
                                                               options:(MTLResourceOptions)options {
  sim::require(options == MTLResourceStorageModeShared, "the host can encode only a shared ICB");
  return refused() ? nil : sim::new_icb(descriptor, count);
}

- (id<MTLFence>)newFence {
  return refused() ? nil : sim::new_fence();
}

- (id<MTLCommandQueue>)newCommandQueueWithMaxCommandBufferCount:(NSUInteger)count {
  return refused() ? nil : sim::new_classic_queue(count);
}

- (id<MTLLibrary>)newLibraryWithSource:(NSString*)source
                               options:(MTLCompileOptions*)options
                                 error:(NSError**)error {
  return sim::new_classic_library(source, options, error);
}

- (id<MTLComputePipelineState>)
    newComputePipelineStateWithDescriptor:(MTLComputePipelineDescriptor*)descriptor
                                  options:(MTLPipelineOption)options
                               reflection:(MTLAutoreleasedComputePipelineReflection*)reflection
                                    error:(NSError**)error {
  return sim::new_classic_pipeline(descriptor, error);
}

- (id<MTLSharedEvent>)newSharedEvent {
  return refused() ? nil : [SimEvent new];
}

- (id<MTL4CommandQueue>)newMTL4CommandQueue {
  [self requireMetal4];
  return refused() ? nil : [SimQueue new];
}

- (id<MTL4CommandBuffer>)newCommandBuffer {
  return refused() ? nil : [SimCommandBuffer new];
}

- (id<MTL4CommandAllocator>)newCommandAllocator {
  if (refused()) return nil;
  ++sim::controls.allocators;
  SimAllocator* allocator = [SimAllocator new];
  allocator->resource = std::make_shared<sim::Allocator>();
  return allocator;
}

- (id<MTL4ArgumentTable>)newArgumentTableWithDescriptor:(MTL4ArgumentTableDescriptor*)descriptor
                                                  error:(NSError**)error {
  sim::require(descriptor.maxBufferBindCount <= sim::kSlots, "a table has at most 31 slots");
  if (refused(error)) return nil;
  SimArgumentTable* table = [SimArgumentTable new];
  table->resource = std::make_shared<sim::Resource>("an argument table");
  table->addresses.resize(descriptor.maxBufferBindCount);
  return table;
}

- (id<MTL4Compiler>)newCompilerWithDescriptor:(MTL4CompilerDescriptor*)descriptor
                                        error:(NSError**)error {
  [self requireMetal4];
  if (refused(error)) return nil;
  SimCompiler* compiler = [SimCompiler new];
  compiler->serializer =
      sim::Strong(static_cast<SimSerializer*>(descriptor.pipelineDataSetSerializer));
  return compiler;
}

- (id<MTL4PipelineDataSetSerializer>)newPipelineDataSetSerializerWithDescriptor:
    (MTL4PipelineDataSetSerializerDescriptor*)descriptor {
  sim::require(
      descriptor.configuration == MTL4PipelineDataSetSerializerConfigurationCaptureBinaries,
      "an archive needs CaptureBinaries alone");
  return [SimSerializer new];
}

- (id<MTL4Archive>)newArchiveWithURL:(NSURL*)url error:(NSError**)error {
  std::ifstream file(url.path.UTF8String);
  if (!file) return sim::refuse(error, 0, "the archive cannot be read");
  SimArchive* archive = [SimArchive new];
  for (std::string key; std::getline(file, key);) archive->keys.insert(key);
  return archive;
}

@end

id<MTLDevice> MTLCreateSystemDefaultDevice() {
  return sim::controls.has_gpu ? [SimDevice new] : nil;
}
