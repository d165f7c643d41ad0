// Shared-storage buffers, and the residency set that lets the GPU touch them.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "core/seam/memory.h"
#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Thread-safe. A Memory's handle is a retained MTLBuffer.
class MemoryManager {
 public:
  MemoryManager(id<MTLDevice> device, id<MTL4CommandQueue> queue);
  ~MemoryManager();

  Memory allocate(size_t nbytes);
  Memory import(std::byte* host, size_t nbytes);
  // Shares a buffer that another library made.
  Memory import(id<MTLBuffer> buffer, size_t offset, size_t nbytes);
  void release(const Memory& memory) noexcept;

  // Counted, since one buffer may be imported twice and a set holds it once.
  void add(id<MTLAllocation> allocation, bool borrowed = false);
  // The set lets go at its next commit. That is now if the allocation is borrowed, or if enough
  // `nbytes` are waiting for one.
  void remove(id<MTLAllocation> allocation, uint64_t nbytes = 0) noexcept;

  // Makes everything allocated or imported so far resident. Call it before each queue commit.
  void commit();

  // Whether some host page may have two GPU addresses, which a barrier has to be told.
  bool may_alias() const { return imported_.load(std::memory_order_relaxed); }

  static id<MTLBuffer> buffer_of(const Memory& memory) {
    return (__bridge id<MTLBuffer>)memory.handle;
  }
  // Where `address`, which lies in `memory`, is in that buffer.
  static uint64_t offset_of(const Memory& memory, uint64_t address) {
    return address - buffer_of(memory).gpuAddress;
  }

 private:
  struct Member {
    size_t count = 0;
    bool borrowed = false;
  };

  Memory adopt(id<MTLBuffer> buffer, size_t offset, size_t nbytes, bool borrowed);
  void commit_locked();

  id<MTLDevice> device_;
  std::mutex mutex_;  // a residency set is not thread-safe
  id<MTLResidencySet> residency_set_;
  std::unordered_map<const void*, Member> members_;
  bool uncommitted_ = false;
  uint64_t removed_bytes_ = 0;  // removed, but not yet committed
  std::atomic<bool> imported_{false};
};

// Memory that the backend keeps for itself.
class InternalBuffer {
 public:
  InternalBuffer(MemoryManager& manager, size_t nbytes)
      : manager_(manager), memory_(manager.allocate(nbytes)) {}
  InternalBuffer(const InternalBuffer&) = delete;
  ~InternalBuffer() { manager_.release(memory_); }

  const Memory& operator*() const { return memory_; }
  const Memory* operator->() const { return &memory_; }

 private:
  MemoryManager& manager_;
  const Memory memory_;
};

// Keeps a pipeline, an ICB or a tensor alive and resident.
template <class Object>
class Resident {
 public:
  Resident(MemoryManager& manager, Object object) : manager_(manager), object_(object) {
    manager.add(object);
  }
  Resident(const Resident&) = delete;
  ~Resident() {
    @autoreleasepool {
      manager_.remove(object_);
      object_ = nil;
    }
  }

  Object get() const { return object_; }

 private:
  MemoryManager& manager_;
  Object object_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
