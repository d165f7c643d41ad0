#include "metal/heap.h"

#include <unistd.h>

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

constexpr MTLResourceOptions kShared =
    MTLResourceStorageModeShared | MTLResourceHazardTrackingModeUntracked;

Heap::Heap(id<MTLDevice> device, id<MTL4CommandQueue> queue) : device_(device) {
  NSError* error = nil;
  resident_ = [device newResidencySetWithDescriptor:[MTLResidencySetDescriptor new] error:&error];
  require(resident_, Errc::Unavailable, "a residency set", error);
  [queue addResidencySet:resident_];
}

Memory Heap::allocate(size_t nbytes) {
  // Metal's validation layer aborts on such a length instead of returning nil.
  if (nbytes > device_.maxBufferLength) {
    fail(Errc::OutOfMemory, "cannot allocate ", nbytes, " bytes: one Metal buffer holds at most ",
         device_.maxBufferLength, "; split the tensor");
  }
  // Metal would grant more, then page until command buffers time out.
  const uint64_t in_use = device_.currentAllocatedSize;
  if (in_use + nbytes > device_.recommendedMaxWorkingSetSize) {
    fail(Errc::OutOfMemory, "cannot allocate ", nbytes, " bytes: ", in_use, " of the GPU's ",
         device_.recommendedMaxWorkingSetSize, " are in use; free some tensors");
  }
  id<MTLBuffer> buffer = [device_ newBufferWithLength:nbytes options:kShared];
  if (!buffer) {
    fail(Errc::OutOfMemory, "Metal refused to allocate ", nbytes, " bytes with ", in_use,
         " in use; free some tensors");
  }
  return adopt(buffer, 0, nbytes);
}

Memory Heap::import(std::byte* host, size_t nbytes) {
  // Metal wraps whole pages only.
  const auto page = static_cast<size_t>(getpagesize());
  const size_t offset = reinterpret_cast<uintptr_t>(host) % page;
  const size_t length = round_up(offset + nbytes, page);
  id<MTLBuffer> buffer = nil;
  if (length <= device_.maxBufferLength) {
    buffer = [device_ newBufferWithBytesNoCopy:host - offset
                                        length:length
                                       options:kShared
                                   deallocator:nil];
  }
  if (!buffer) {
    fail(Errc::Unavailable, "Metal cannot share these ", nbytes,
         " bytes: it needs writable pages in one mapping of at most ", device_.maxBufferLength,
         " bytes; copy them with Device.tensor");
  }
  imported_.store(true, std::memory_order_relaxed);
  return adopt(buffer, offset, nbytes);
}

Memory Heap::import(id<MTLBuffer> buffer, size_t offset, size_t nbytes) {
  if (buffer.storageMode != MTLStorageModeShared) {
    fail(Errc::Unavailable, "this Metal buffer is not in shared storage; copy it to the CPU first");
  }
  if (offset > buffer.length || nbytes > buffer.length - offset) {
    fail(Errc::Unavailable, nbytes, " bytes at offset ", offset, " do not fit a Metal buffer of ",
         buffer.length, "; its producer described it wrongly");
  }
  return adopt(buffer, offset, nbytes);
}

Memory Heap::adopt(id<MTLBuffer> buffer, size_t offset, size_t nbytes) {
  add(buffer);
  return {.address = buffer.gpuAddress + offset,
          .host = static_cast<std::byte*>(buffer.contents) + offset,
          .size = nbytes,
          .handle = (__bridge_retained void*)buffer};
}

void Heap::release(const Memory& memory) noexcept {
  @autoreleasepool {
    remove((__bridge_transfer id<MTLBuffer>)memory.handle);
  }
}

void Heap::add(id<MTLAllocation> allocation) {
  const std::lock_guard lock(mutex_);
  if (counts_[(__bridge const void*)allocation]++ > 0) return;
  [resident_ addAllocation:allocation];
  uncommitted_ = true;
}

void Heap::remove(id<MTLAllocation> allocation) noexcept {
  const std::lock_guard lock(mutex_);
  const auto count = counts_.find((__bridge const void*)allocation);
  if (--count->second > 0) return;
  counts_.erase(count);
  // The set holds it until the set is committed, and the caller wants the pages back now.
  [resident_ removeAllocation:allocation];
  [resident_ commit];
  uncommitted_ = false;
}

void Heap::commit() {
  const std::lock_guard lock(mutex_);
  if (uncommitted_) [resident_ commit];
  uncommitted_ = false;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
