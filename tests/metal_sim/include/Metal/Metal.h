// The part of Metal that the backend uses. test_declarations.py compares it with Apple's sources.
// Classes list their instance variables because GCC's Objective-C runtime cannot synthesize them.
//
// Without ../include-metal4 on the include path, this has only what macOS 14's SDK has.
#pragma once

#import <Foundation/Foundation.h>

#if __has_include(<Metal/MTL4CommandQueue.h>)
#define METAL_SIM_HAS_METAL4
#endif

typedef uint64_t MTLGPUAddress;

struct MTLSize {
  NSUInteger width, height, depth;
};

inline MTLSize MTLSizeMake(NSUInteger width, NSUInteger height, NSUInteger depth) {
  return {width, height, depth};
}

struct MTLResourceID {
  uint64_t _impl;
};

struct MTLSizeAndAlign {
  NSUInteger size, align;
};

// Memory

enum MTLStorageMode : NSUInteger { MTLStorageModeShared = 0, MTLStorageModePrivate = 2 };

typedef NSUInteger MTLResourceOptions;
enum : MTLResourceOptions {
  MTLResourceStorageModeShared = 0,
  MTLResourceStorageModePrivate = 2 << 4,
  MTLResourceHazardTrackingModeUntracked = 1 << 8,
};

@protocol MTLAllocation <NSObject>
@end

@protocol MTLResource <MTLAllocation>
@property(readonly) MTLStorageMode storageMode;
@property(readonly) MTLResourceOptions resourceOptions;
@end

@protocol MTLTensor;
@class MTLTensorDescriptor;

@protocol MTLBuffer <MTLResource>
@property(readonly) MTLGPUAddress gpuAddress;
@property(readonly) NSUInteger length;
- (void*)contents;
#ifdef METAL_SIM_HAS_METAL4
- (id<MTLTensor>)newTensorWithDescriptor:(MTLTensorDescriptor*)descriptor
                                  offset:(NSUInteger)offset
                                   error:(NSError**)error API_AVAILABLE(macos(26.0));
#endif
@end

@protocol MTLFence <NSObject>
@end

// Compiling

enum MTLLanguageVersion : NSUInteger {
  MTLLanguageVersion3_1 = 196609,
#ifdef METAL_SIM_HAS_METAL4
  MTLLanguageVersion4_0 API_AVAILABLE(macos(26.0)) = 4 << 16,
#endif
};
enum MTLMathMode : NSInteger { MTLMathModeSafe = 0, MTLMathModeRelaxed = 1 };
enum MTLMathFloatingPointFunctions : NSInteger {
  MTLMathFloatingPointFunctionsFast = 0,
  MTLMathFloatingPointFunctionsPrecise = 1,
};
enum MTLLibraryError : NSUInteger {
  MTLLibraryErrorCompileFailure = 3,
  MTLLibraryErrorFunctionNotFound = 5,
};

@interface MTLCompileOptions : NSObject {
  MTLLanguageVersion languageVersion;
  BOOL fastMathEnabled;
  MTLMathMode mathMode;
  MTLMathFloatingPointFunctions mathFloatingPointFunctions;
}
@property(nonatomic) MTLLanguageVersion languageVersion;
@property(nonatomic) BOOL fastMathEnabled;
#ifdef METAL_SIM_HAS_METAL4
@property(nonatomic) MTLMathMode mathMode API_AVAILABLE(macos(15.0));
@property(nonatomic)
    MTLMathFloatingPointFunctions mathFloatingPointFunctions API_AVAILABLE(macos(15.0));
#endif
@end

@protocol MTLFunction <NSObject>
@end

@protocol MTLLibrary <NSObject>
- (id<MTLFunction>)newFunctionWithName:(NSString*)name;
@end

typedef NSUInteger MTLPipelineOption;
enum : MTLPipelineOption { MTLPipelineOptionNone = 0 };

@class MTLComputePipelineReflection;
typedef MTLComputePipelineReflection* MTLAutoreleasedComputePipelineReflection;

@protocol MTLComputePipelineState <MTLAllocation>
@property(readonly) NSUInteger maxTotalThreadsPerThreadgroup;
@property(readonly) NSUInteger threadExecutionWidth;
@property(readonly) NSUInteger staticThreadgroupMemoryLength;
@property(readonly) BOOL supportIndirectCommandBuffers;
@end

#import <Metal/MTLCommandQueue.h>
#ifdef METAL_SIM_HAS_METAL4
#import <Metal/MTL4CommandQueue.h>
#endif

// The device

#ifdef METAL_SIM_HAS_METAL4
enum MTLGPUFamily : NSInteger { MTLGPUFamilyMetal4 API_AVAILABLE(macos(26.0)) = 5002 };
#endif

@protocol MTLDevice <NSObject>
@property(readonly) NSString* name;
@property(readonly) MTLSize maxThreadsPerThreadgroup;
@property(readonly) NSUInteger maxThreadgroupMemoryLength;
@property(readonly) NSUInteger maxBufferLength;
@property(readonly) NSUInteger currentAllocatedSize;
@property(readonly) uint64_t recommendedMaxWorkingSetSize;
@property(readonly) BOOL hasUnifiedMemory;
- (id<MTLBuffer>)newBufferWithLength:(NSUInteger)length options:(MTLResourceOptions)options;
- (id<MTLBuffer>)newBufferWithBytesNoCopy:(void*)pointer
                                   length:(NSUInteger)length
                                  options:(MTLResourceOptions)options
                              deallocator:(void (^)(void*, NSUInteger))deallocator;
- (id<MTLFence>)newFence;
- (id<MTLCommandQueue>)newCommandQueueWithMaxCommandBufferCount:(NSUInteger)count;
- (id<MTLLibrary>)newLibraryWithSource:(NSString*)source
                               options:(MTLCompileOptions*)options
                                 error:(NSError**)error;
- (id<MTLComputePipelineState>)
    newComputePipelineStateWithDescriptor:(MTLComputePipelineDescriptor*)descriptor
                                  options:(MTLPipelineOption)options
                               reflection:(MTLAutoreleasedComputePipelineReflection*)reflection
                                    error:(NSError**)error;
#ifdef METAL_SIM_HAS_METAL4
- (BOOL)supportsFamily:(MTLGPUFamily)family API_AVAILABLE(macos(26.0));
- (id<MTLResidencySet>)newResidencySetWithDescriptor:(MTLResidencySetDescriptor*)descriptor
                                               error:(NSError**)error API_AVAILABLE(macos(26.0));
- (MTLSizeAndAlign)tensorSizeAndAlignWithDescriptor:(MTLTensorDescriptor*)descriptor
    API_AVAILABLE(macos(26.0));
- (id<MTLIndirectCommandBuffer>)newIndirectCommandBufferWithDescriptor:
                                    (MTLIndirectCommandBufferDescriptor*)descriptor
                                                       maxCommandCount:(NSUInteger)count
                                                               options:(MTLResourceOptions)options
    API_AVAILABLE(macos(26.0));
- (id<MTLSharedEvent>)newSharedEvent API_AVAILABLE(macos(26.0));
- (id<MTL4CommandQueue>)newMTL4CommandQueue API_AVAILABLE(macos(26.0));
- (id<MTL4CommandAllocator>)newCommandAllocator API_AVAILABLE(macos(26.0));
- (id<MTL4CommandBuffer>)newCommandBuffer API_AVAILABLE(macos(26.0));
- (id<MTL4ArgumentTable>)newArgumentTableWithDescriptor:(MTL4ArgumentTableDescriptor*)descriptor
                                                  error:(NSError**)error API_AVAILABLE(macos(26.0));
- (id<MTL4Compiler>)newCompilerWithDescriptor:(MTL4CompilerDescriptor*)descriptor
                                        error:(NSError**)error API_AVAILABLE(macos(26.0));
- (id<MTL4PipelineDataSetSerializer>)newPipelineDataSetSerializerWithDescriptor:
    (MTL4PipelineDataSetSerializerDescriptor*)descriptor API_AVAILABLE(macos(26.0));
- (id<MTL4Archive>)newArchiveWithURL:(NSURL*)url error:(NSError**)error API_AVAILABLE(macos(26.0));
#endif
@end

extern "C" id<MTLDevice> MTLCreateSystemDefaultDevice() __attribute__((ns_returns_retained));
