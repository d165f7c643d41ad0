#include "metal/memory_manager.h"

#include <unistd.h>

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

constexpr MTLResourceOptions kShared =
    MTLResourceStorageModeShared | MTLResourceHazardTrackingModeUntracked;

constexpr uint64_t kMaxRemovedBytes = 16 << 20;

MemoryManager::MemoryManager(id<MTLDevice> device, id<MTL4CommandQueue> queue) : device_(device) {
  NSError* error = nil;
  residency_set_ = [device newResidencySetWithDescriptor:[MTLResidencySetDescriptor new]
                                                   error:&error];
  require(residency_set_, Errc::Unavailable, "a residency set", error);
  [queue addResidencySet:residency_set_];
}

MemoryManager::~MemoryManager() { commit(); }

Memory MemoryManager::allocate(size_t nbytes) {
  // Metal's validation layer aborts on a length above the maximum, instead of returning nil.
  if (nbytes > device_.maxBufferLength) {
    fail(Errc::OutOfMemory, "cannot allocate ", nbytes, " bytes: one Metal buffer holds at most ",
         device_.maxBufferLength, "; split the tensor");
  }
  // Metal allocates beyond the recommended working set, and then pages until command buffers time
  // out. Before refusing, commit the residency set, which frees the buffers removed from it.
  const uint64_t most = device_.recommendedMaxWorkingSetSize;
  if (device_.currentAllocatedSize + nbytes > most) commit();
  const uint64_t in_use = device_.currentAllocatedSize;
  if (in_use + nbytes > most) {
    fail(Errc::OutOfMemory, "cannot allocate ", nbytes, " bytes: ", in_use, " of the GPU's ", most,
         " are in use; free some tensors");
  }
  id<MTLBuffer> buffer = [device_ newBufferWithLength:nbytes options:kShared];
  if (!buffer) {
    fail(Errc::OutOfMemory, "Metal refused to allocate ", nbytes, " bytes with ", in_use,
         " in use; free some tensors");
  }
  Memory memory = adopt(buffer, 0, nbytes, false);
  memory.zeroed = true;  // Metal clears a new buffer
  return memory;
}

Memory MemoryManager::import(std::byte* host, size_t nbytes) {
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
         " bytes");
  }
  imported_.store(true, std::memory_order_relaxed);
  return adopt(buffer, offset, nbytes, true);
}

Memory MemoryManager::import(id<MTLBuffer> buffer, size_t offset, size_t nbytes) {
  if (buffer.storageMode != MTLStorageModeShared) {
    fail(Errc::Unavailable, "this Metal buffer is not in shared storage; copy it to the CPU first");
  }
  if (offset > buffer.length || nbytes > buffer.length - offset) {
    fail(Errc::Unavailable, nbytes, " bytes at offset ", offset, " do not fit a Metal buffer of ",
         buffer.length, "; its producer described it wrongly");
  }
  return adopt(buffer, offset, nbytes, true);
}

Memory MemoryManager::adopt(id<MTLBuffer> buffer, size_t offset, size_t nbytes, bool borrowed) {
  add(buffer, borrowed);
  return {.address = buffer.gpuAddress + offset,
          .host = static_cast<std::byte*>(buffer.contents) + offset,
          .size = nbytes,
          .handle = (__bridge_retained void*)buffer};
}

void MemoryManager::release(const Memory& memory) noexcept {
  @autoreleasepool {
    id<MTLBuffer> buffer = (__bridge_transfer id<MTLBuffer>)memory.handle;
    remove(buffer, buffer.length);
  }
}

void MemoryManager::add(id<MTLAllocation> allocation, bool borrowed) {
  const std::lock_guard lock(mutex_);
  Member& member = members_[(__bridge const void*)allocation];
  if (member.count++ > 0) return;
  member.borrowed = borrowed;
  [residency_set_ addAllocation:allocation];
  uncommitted_ = true;
}

void MemoryManager::remove(id<MTLAllocation> allocation, uint64_t nbytes) noexcept {
  const std::lock_guard lock(mutex_);
  const auto member = members_.find((__bridge const void*)allocation);
  if (--member->second.count > 0) return;
  // Borrowed memory must leave the set now: its owner may unmap it as soon as this returns.
  const bool borrowed = member->second.borrowed;
  members_.erase(member);
  [residency_set_ removeAllocation:allocation];
  uncommitted_ = true;
  removed_bytes_ += nbytes;
  if (borrowed || removed_bytes_ >= kMaxRemovedBytes) commit_locked();
}

void MemoryManager::commit() {
  const std::lock_guard lock(mutex_);
  if (uncommitted_) commit_locked();
}

void MemoryManager::commit_locked() {
  [residency_set_ commit];
  uncommitted_ = false;
  removed_bytes_ = 0;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
