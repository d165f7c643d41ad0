#include "metal/memory_manager.h"

#include <unistd.h>

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

constexpr MTLResourceOptions kShared =
    MTLResourceStorageModeShared | MTLResourceHazardTrackingModeUntracked;

// Metal allocates beyond the recommended working set, and then pages until command buffers time
// out. Making that much resident is reported to panic macOS 26.
bool MemoryManager::fits_working_set(size_t nbytes) {
  const uint64_t most = device_.recommendedMaxWorkingSetSize;
  if (device_.currentAllocatedSize + nbytes > most) residency_->commit();
  return device_.currentAllocatedSize + nbytes <= most;
}

Memory MemoryManager::allocate(size_t nbytes) {
  // Metal's validation layer aborts on a length above the maximum, instead of returning nil.
  if (nbytes > device_.maxBufferLength) {
    fail(Errc::OutOfMemory, "cannot allocate ", nbytes, " bytes: one Metal buffer holds at most ",
         device_.maxBufferLength, "; split the tensor");
  }
  if (!fits_working_set(nbytes)) {
    fail(Errc::OutOfMemory, "cannot allocate ", nbytes, " bytes: ", device_.currentAllocatedSize,
         " of the GPU's ", device_.recommendedMaxWorkingSetSize, " are in use; free some tensors");
  }
  id<MTLBuffer> buffer = [device_ newBufferWithLength:nbytes options:kShared];
  if (!buffer) {
    fail(Errc::OutOfMemory, "Metal refused to allocate ", nbytes, " bytes with ",
         device_.currentAllocatedSize, " in use; free some tensors");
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
    if (!fits_working_set(length)) {
      fail(Errc::Unavailable, "Metal cannot share these ", nbytes,
           " bytes: ", device_.currentAllocatedSize, " of the GPU's ",
           device_.recommendedMaxWorkingSetSize, " are in use, so free some tensors first");
    }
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
  auto* const host = static_cast<std::byte*>(buffer.contents);
  const uint64_t begin = reinterpret_cast<uintptr_t>(host), end = begin + buffer.length;
  const std::lock_guard lock(mutex_);
  if (Pages& pages = buffers_[(__bridge const void*)buffer]; pages.count++ == 0) {
    const auto* older = host_ranges_.furthest_from(end - 1);
    pages.is_alias = older && older->end > begin;
    pages.key = host_ranges_.insert(begin, end);
    aliases_ += pages.is_alias;
    residency_->add(buffer, borrowed);
  }
  return {.address = buffer.gpuAddress + offset,
          .host = host + offset,
          .size = nbytes,
          .handle = (__bridge_retained void*)buffer};
}

void MemoryManager::release_all(std::span<const Memory> memories) noexcept {
  @autoreleasepool {
    const std::lock_guard lock(mutex_);
    for (const Memory& memory : memories) {
      id<MTLBuffer> buffer = (__bridge_transfer id<MTLBuffer>)memory.handle;
      const auto found = buffers_.find(memory.handle);
      if (--found->second.count > 0) continue;
      host_ranges_.erase(found->second.key);
      aliases_ -= found->second.is_alias;
      buffers_.erase(found);
      residency_->remove(buffer, buffer.length);
    }
    residency_->commit_if_due();
  }
}

API_AVAILABLE_END
}  // namespace ferrule::metal
