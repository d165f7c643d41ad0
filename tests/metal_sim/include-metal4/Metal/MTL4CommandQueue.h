// The part of Metal that the backend's Metal 4 path uses, and that macOS 14's SDK lacks. Metal.h
// includes this if it is on the include path.
//
// Everything is marked as new in macOS 26, which is stricter than Apple's headers. Compiling for an
// older macOS then proves that the backend guards every use with a version check.
#pragma once

API_AVAILABLE_BEGIN(macos(26.0))

// Memory

enum MTLTensorDataType : NSInteger {
  MTLTensorDataTypeFloat32 = 3,
  MTLTensorDataTypeFloat16 = 16,
  MTLTensorDataTypeBFloat16 = 121,
  MTLTensorDataTypeInt8 = 45,
  MTLTensorDataTypeUInt8 = 49,
  MTLTensorDataTypeInt16 = 37,
  MTLTensorDataTypeUInt16 = 41,
  MTLTensorDataTypeInt32 = 29,
  MTLTensorDataTypeUInt32 = 33,
  MTLTensorDataTypeInt4 = 143,
  MTLTensorDataTypeMetalFloat8E4M3 = 142,
};

typedef NSUInteger MTLTensorUsage;
enum : MTLTensorUsage { MTLTensorUsageCompute = 1 << 0 };

@interface MTLTensorExtents : NSObject {
  NSUInteger rank;
  NSInteger values_[16];
}
@property(nonatomic, readonly) NSUInteger rank;
- (instancetype)initWithRank:(NSUInteger)rank values:(const NSInteger*)values;
- (NSInteger)extentAtDimensionIndex:(NSUInteger)index;
@end

@interface MTLTensorDescriptor : NSObject {
  MTLTensorExtents *dimensions, *strides;
  MTLTensorDataType dataType;
  MTLTensorUsage usage;
  MTLResourceOptions resourceOptions;
}
@property(nonatomic, retain) MTLTensorExtents* dimensions;
@property(nonatomic, retain) MTLTensorExtents* strides;
@property(nonatomic) MTLTensorDataType dataType;
@property(nonatomic) MTLTensorUsage usage;
@property(nonatomic) MTLResourceOptions resourceOptions;
@end

@protocol MTLTensor <MTLResource>
@property(readonly) MTLResourceID gpuResourceID;
@end

@interface MTLResidencySetDescriptor : NSObject
@end

@protocol MTLResidencySet <NSObject>
- (void)addAllocation:(id<MTLAllocation>)allocation;
- (void)removeAllocation:(id<MTLAllocation>)allocation;
- (void)commit;
- (void)requestResidency;
- (void)endResidency;
@end

// Events

@protocol MTLEvent <NSObject>
@end

@protocol MTLSharedEvent <MTLEvent>
@property uint64_t signaledValue;
- (BOOL)waitUntilSignaledValue:(uint64_t)value timeoutMS:(uint64_t)milliseconds;
@end

// Compiling

@interface MTL4LibraryDescriptor : NSObject {
  NSString* source;
  MTLCompileOptions* options;
}
@property(nonatomic, retain) NSString* source;
@property(nonatomic, retain) MTLCompileOptions* options;
@end

@interface MTL4FunctionDescriptor : NSObject
@end

@interface MTL4LibraryFunctionDescriptor : MTL4FunctionDescriptor {
  NSString* name;
  id<MTLLibrary> library;
}
@property(nonatomic, retain) NSString* name;
@property(nonatomic, retain) id<MTLLibrary> library;
@end

enum MTL4IndirectCommandBufferSupportState : NSInteger {
  MTL4IndirectCommandBufferSupportStateDisabled = 0,
  MTL4IndirectCommandBufferSupportStateEnabled = 1,
};

@interface MTL4PipelineDescriptor : NSObject
@end

@interface MTL4ComputePipelineDescriptor : MTL4PipelineDescriptor {
  MTL4FunctionDescriptor* computeFunctionDescriptor;
  NSUInteger maxTotalThreadsPerThreadgroup;
  MTLSize requiredThreadsPerThreadgroup;
  MTL4IndirectCommandBufferSupportState supportIndirectCommandBuffers;
}
@property(nonatomic) MTLSize requiredThreadsPerThreadgroup;
@property(nonatomic) MTL4IndirectCommandBufferSupportState supportIndirectCommandBuffers;
@property(nonatomic, retain) MTL4FunctionDescriptor* computeFunctionDescriptor;
@property(nonatomic) NSUInteger maxTotalThreadsPerThreadgroup;
@end

typedef NSUInteger MTL4PipelineDataSetSerializerConfiguration;
enum : MTL4PipelineDataSetSerializerConfiguration {
  MTL4PipelineDataSetSerializerConfigurationCaptureBinaries = 1 << 1,
};

@interface MTL4PipelineDataSetSerializerDescriptor : NSObject {
  MTL4PipelineDataSetSerializerConfiguration configuration;
}
@property(nonatomic) MTL4PipelineDataSetSerializerConfiguration configuration;
@end

@protocol MTL4PipelineDataSetSerializer <NSObject>
- (BOOL)serializeAsArchiveAndFlushToURL:(NSURL*)url error:(NSError**)error;
@end

@protocol MTL4Archive <NSObject>
- (id<MTLComputePipelineState>)newComputePipelineStateWithDescriptor:
                                   (MTL4ComputePipelineDescriptor*)descriptor
                                                               error:(NSError**)error;
@end

@interface MTL4CompilerDescriptor : NSObject {
  id<MTL4PipelineDataSetSerializer> pipelineDataSetSerializer;
}
@property(nonatomic, retain) id<MTL4PipelineDataSetSerializer> pipelineDataSetSerializer;
@end

@interface MTL4CompilerTaskOptions : NSObject
@end

@protocol MTL4Compiler <NSObject>
- (id<MTLLibrary>)newLibraryWithDescriptor:(MTL4LibraryDescriptor*)descriptor
                                     error:(NSError**)error;
- (id<MTLComputePipelineState>)
    newComputePipelineStateWithDescriptor:(MTL4ComputePipelineDescriptor*)descriptor
                      compilerTaskOptions:(MTL4CompilerTaskOptions*)options
                                    error:(NSError**)error;
@end

// Indirect command buffers

typedef NSUInteger MTLIndirectCommandType;
enum : MTLIndirectCommandType {
  MTLIndirectCommandTypeConcurrentDispatch = 1 << 5,
  MTLIndirectCommandTypeConcurrentDispatchThreads = 1 << 6,
};

@interface MTLIndirectCommandBufferDescriptor : NSObject {
  MTLIndirectCommandType commandTypes;
  BOOL inheritPipelineState, inheritBuffers;
  NSUInteger maxKernelBufferBindCount, maxKernelThreadgroupMemoryBindCount;
}
@property(nonatomic) MTLIndirectCommandType commandTypes;
@property(nonatomic) BOOL inheritPipelineState;
@property(nonatomic) BOOL inheritBuffers;
@property(nonatomic) NSUInteger maxKernelBufferBindCount;
@property(nonatomic) NSUInteger maxKernelThreadgroupMemoryBindCount;
@end

@protocol MTLIndirectComputeCommand <NSObject>
- (void)setBarrier;
- (void)setComputePipelineState:(id<MTLComputePipelineState>)state;
- (void)setKernelBuffer:(id<MTLBuffer>)buffer offset:(NSUInteger)offset atIndex:(NSUInteger)index;
- (void)setThreadgroupMemoryLength:(NSUInteger)length atIndex:(NSUInteger)index;
- (void)concurrentDispatchThreadgroups:(MTLSize)groups threadsPerThreadgroup:(MTLSize)group;
- (void)concurrentDispatchThreads:(MTLSize)threads threadsPerThreadgroup:(MTLSize)group;
@end

@protocol MTLIndirectCommandBuffer <MTLResource>
@property(readonly) NSUInteger size;
- (id<MTLIndirectComputeCommand>)indirectComputeCommandAtIndex:(NSUInteger)index;
@end

// Encoding

typedef NSUInteger MTLStages;
enum : MTLStages { MTLStageDispatch = 1 << 27, MTLStageBlit = 1 << 28 };

typedef NSUInteger MTL4VisibilityOptions;
enum : MTL4VisibilityOptions {
  MTL4VisibilityOptionNone = 0,
  MTL4VisibilityOptionDevice = 1 << 0,
  MTL4VisibilityOptionResourceAlias = 1 << 1,
};

@interface MTL4ArgumentTableDescriptor : NSObject {
  NSUInteger maxBufferBindCount;
  BOOL initializeBindings;
}
@property(nonatomic) NSUInteger maxBufferBindCount;
@property(nonatomic) BOOL initializeBindings;
@end

@protocol MTL4ArgumentTable <NSObject>
- (void)setAddress:(MTLGPUAddress)address atIndex:(NSUInteger)index;
- (void)setResource:(MTLResourceID)resource atBufferIndex:(NSUInteger)index;
@end

@protocol MTL4CommandAllocator <NSObject>
- (uint64_t)allocatedSize;
- (void)reset;
@end

@protocol MTL4CommandEncoder <NSObject>
- (void)barrierAfterQueueStages:(MTLStages)after
                   beforeStages:(MTLStages)before
              visibilityOptions:(MTL4VisibilityOptions)visibility;
- (void)barrierAfterEncoderStages:(MTLStages)after
              beforeEncoderStages:(MTLStages)before
                visibilityOptions:(MTL4VisibilityOptions)visibility;
- (void)endEncoding;
@end

@protocol MTL4ComputeCommandEncoder <MTL4CommandEncoder>
- (void)setComputePipelineState:(id<MTLComputePipelineState>)state;
- (void)setArgumentTable:(id<MTL4ArgumentTable>)table;
- (void)setThreadgroupMemoryLength:(NSUInteger)length atIndex:(NSUInteger)index;
- (void)dispatchThreads:(MTLSize)threads threadsPerThreadgroup:(MTLSize)group;
- (void)dispatchThreadgroups:(MTLSize)groups threadsPerThreadgroup:(MTLSize)group;
- (void)copyFromBuffer:(id<MTLBuffer>)source
          sourceOffset:(NSUInteger)sourceOffset
              toBuffer:(id<MTLBuffer>)destination
     destinationOffset:(NSUInteger)destinationOffset
                  size:(NSUInteger)size;
- (void)fillBuffer:(id<MTLBuffer>)buffer range:(NSRange)range value:(uint8_t)value;
- (void)executeCommandsInBuffer:(id<MTLIndirectCommandBuffer>)buffer withRange:(NSRange)range;
- (void)optimizeIndirectCommandBuffer:(id<MTLIndirectCommandBuffer>)buffer withRange:(NSRange)range;
@end

@protocol MTL4CommandBuffer <NSObject>
- (void)beginCommandBufferWithAllocator:(id<MTL4CommandAllocator>)allocator;
- (id<MTL4ComputeCommandEncoder>)computeCommandEncoder;
- (void)endCommandBuffer;
@end

// The queue

enum MTL4CommandQueueError : NSInteger {
  MTL4CommandQueueErrorTimeout = 1,
  MTL4CommandQueueErrorNotPermitted = 2,
  MTL4CommandQueueErrorOutOfMemory = 3,
  MTL4CommandQueueErrorAccessRevoked = 5,
  MTL4CommandQueueErrorInternal = 6,
};

@protocol MTL4CommitFeedback <NSObject>
@property(readonly) NSError* error;
@property(readonly) CFTimeInterval GPUStartTime;
@property(readonly) CFTimeInterval GPUEndTime;
@end

typedef void (^MTL4CommitFeedbackHandler)(id<MTL4CommitFeedback>);

@interface MTL4CommitOptions : NSObject
- (void)addFeedbackHandler:(MTL4CommitFeedbackHandler)handler;
@end

@protocol MTL4CommandQueue <NSObject>
- (void)addResidencySet:(id<MTLResidencySet>)set;
- (void)commit:(const id<MTL4CommandBuffer>[])buffers
         count:(NSUInteger)count
       options:(MTL4CommitOptions*)options;
- (void)signalEvent:(id<MTLEvent>)event value:(uint64_t)value;
- (void)waitForEvent:(id<MTLEvent>)event value:(uint64_t)value;
@end

API_AVAILABLE_END
