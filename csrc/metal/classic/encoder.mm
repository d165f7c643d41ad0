#include "metal/classic/encoder.h"

#include <utility>

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

namespace {

constexpr size_t kMaxSetBytes = 4096;

Cause classic_cause(NSError* error) {
  switch (error.code) {
    case MTLCommandBufferErrorTimeout: return Cause::Timeout;
    case MTLCommandBufferErrorPageFault: return Cause::PageFault;
    case MTLCommandBufferErrorOutOfMemory: return Cause::OutOfMemory;
    case MTLCommandBufferErrorNotPermitted:
    case MTLCommandBufferErrorAccessRevoked: return Cause::Denied;
    default: return Cause::Unknown;
  }
}

}  // namespace

void ClassicEncoder::begin() {
  // A long submission has many command buffers, and each is autoreleased.
  @autoreleasepool {
    command_buffer_ = [queue_.queue commandBufferWithUnretainedReferences];
    encoder_ = [command_buffer_ computeCommandEncoderWithDispatchType:MTLDispatchTypeConcurrent];
  }
  require(command_buffer_, Errc::OutOfMemory, "a command buffer");
  require(encoder_, Errc::OutOfMemory, "an encoder");
  addresses_ = {};
  usages_.clear();
  if (queue_.has_work) [encoder_ waitForFence:queue_.fence];
}

void ClassicEncoder::commit(Timeline::Receipt receipt) {
  [encoder_ updateFence:queue_.fence];
  [encoder_ endEncoding];
  encoder_ = nil;
  [command_buffer_ addCompletedHandler:^(id<MTLCommandBuffer> ended) {
    @autoreleasepool {
      NSError* error = ended.error;
      receipt.deliver(error, classic_cause(error), ended.GPUStartTime, ended.GPUEndTime);
    }
  }];
  [command_buffer_ commit];
  queue_.has_work = true;
}

void ClassicEncoder::barrier() { [encoder_ memoryBarrierWithScope:MTLBarrierScopeBuffers]; }

void ClassicEncoder::set_pipeline(id<MTLComputePipelineState> state) {
  [encoder_ setComputePipelineState:state];
}

void ClassicEncoder::set_threadgroup_memory(size_t index, uint64_t nbytes) {
  [encoder_ setThreadgroupMemoryLength:nbytes atIndex:index];
}

void ClassicEncoder::bind(size_t slot, const Location& location) {
  if (std::exchange(addresses_[slot], location.address) == location.address) return;
  // The alignment that a buffer of constants needs depends on the GPU's family, which a virtual GPU
  // misreports. Metal aligns its own copy.
  if (location.constant_bytes && location.constant_bytes <= kMaxSetBytes) {
    [encoder_ setBytes:location.host() length:location.constant_bytes atIndex:slot];
  } else {
    [encoder_ setBuffer:location.buffer() offset:location.offset() atIndex:slot];
  }
}

void ClassicEncoder::declare(const Memory& memory, bool written) {
  const MTLResourceUsage usage = MTLResourceUsageRead | (written ? MTLResourceUsageWrite : 0ul);
  MTLResourceUsage& declared = usages_[memory.handle];
  if ((declared & usage) == usage) return;
  declared = usage;
  [encoder_ useResource:Location::start_of(memory).buffer() usage:usage];
}

void ClassicEncoder::launch(const Geometry& geometry) {
  if (geometry.counts_threads) {
    [encoder_ dispatchThreads:geometry.grid threadsPerThreadgroup:geometry.group];
  } else {
    [encoder_ dispatchThreadgroups:geometry.grid threadsPerThreadgroup:geometry.group];
  }
}

API_AVAILABLE_END
}  // namespace ferrule::metal
