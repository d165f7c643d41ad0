// Buffers and residency. On Metal 4 the GPU may touch only what is in a committed residency set.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "core/seam/memory.h"
#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Creates and imports shared-storage MTLBuffers (there is no MTLHeap), and owns the queue's one
// residency set. Thread-safe.
//
// Each Memory that it returns holds a retained MTLBuffer in `handle`, until `release`. `allocate`
// throws OutOfMemory, and `import` throws Unavailable. Call `release` and `remove` only once no
// committed work uses the object.
class MemoryManager {
 public:
  MemoryManager(id<MTLDevice> device, id<MTL4CommandQueue> queue);
  ~MemoryManager();

  Memory allocate(size_t nbytes);
  // Wraps host memory without a copy.
  Memory import(std::byte* host, size_t nbytes);
  // Shares a buffer that another library made.
  Memory import(id<MTLBuffer> buffer, size_t offset, size_t nbytes);
  void release(const Memory& memory) noexcept;

  // Adds to the residency set. Additions are reference-counted, since one buffer may be imported
  // twice and the set holds it only once. `borrowed` means that someone else owns the memory.
  void add(id<MTLAllocation> allocation, bool borrowed = false);
  // Undoes one `add`, and the last such call removes the allocation from the set. The set still
  // retains the allocation until its next commit, so the removal is committed at once if the memory
  // is borrowed, or if the `nbytes` of uncommitted removals reach kMaxRemovedBytes.
  void remove(id<MTLAllocation> allocation, uint64_t nbytes = 0) noexcept;

  // Commits the residency set, if it has changed. Call this before each commit to the queue.
  void commit();

  // True once any host memory has been imported. Two imports can give one page two GPU addresses,
  // so barriers then need MTL4VisibilityOptionResourceAlias.
  bool may_alias() const { return imported_.load(std::memory_order_relaxed); }

  static id<MTLBuffer> buffer_of(const Memory& memory) {
    return (__bridge id<MTLBuffer>)memory.handle;
  }
  // The offset of a GPU address in the MTLBuffer of `memory`.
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
  uint64_t removed_bytes_ = 0;  // since the set's last commit
  std::atomic<bool> imported_{false};
};

// Owns a buffer for the backend's own use, such as constants or a fault record.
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

// Keeps a pipeline state, an indirect command buffer or a tensor alive and in the residency set.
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
