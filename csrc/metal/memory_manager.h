// Creates and imports the buffers that both paths use.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>

#include "core/base/interval_tree.h"
#include "core/seam/memory.h"
#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

// Hears of each buffer's life, for a path that keeps a residency set: see metal4/residency.h.
// Classic Metal declares its buffers to each encoder instead, and uses this class as it is.
class Residency {
 public:
  virtual ~Residency() = default;

  // `borrowed` means that someone else owns the memory.
  virtual void add(id /*allocation*/, bool /*borrowed*/) {}
  virtual void remove(id /*allocation*/, uint64_t /*nbytes*/) noexcept {}
  // Call this after `remove`. It commits if the removals so far cannot wait.
  virtual void commit_if_due() noexcept {}
  // Makes the changes so far take effect, which frees the buffers that were removed.
  virtual void commit() {}
};

// Every buffer is an MTLBuffer of its own, in shared storage. Thread-safe.
//
// Each Memory that it returns holds a retained MTLBuffer in `handle`, until `release`. `allocate`
// throws OutOfMemory, and `import` throws Unavailable. Call `release` only once no committed work
// uses the memory.
class MemoryManager {
 public:
  MemoryManager(id<MTLDevice> device, std::unique_ptr<Residency> residency)
      : device_(device), residency_(std::move(residency)) {}

  Memory allocate(size_t nbytes);
  // Wraps host memory without a copy.
  Memory import(std::byte* host, size_t nbytes);
  // Shares a buffer that another library made.
  Memory import(id<MTLBuffer> buffer, size_t offset, size_t nbytes);
  void release(const Memory& memory) noexcept { release_all({&memory, 1}); }
  void release_all(std::span<const Memory> memories) noexcept;

  Residency& residency() const { return *residency_; }
  // Whether two of the live buffers may share a page, which then has two GPU addresses.
  bool may_alias() const { return aliases_.load(std::memory_order_relaxed) > 0; }

 private:
  // A live MTLBuffer, which may have been imported more than once.
  struct Pages {
    size_t count = 0;
    IntervalTree<>::Key key = {};
    bool is_alias = false;  // it shared a page with an older buffer when it came
  };

  bool fits_working_set(size_t nbytes);
  Memory adopt(id<MTLBuffer> buffer, size_t offset, size_t nbytes, bool borrowed);

  id<MTLDevice> device_;
  const std::unique_ptr<Residency> residency_;
  std::atomic<size_t> aliases_ = 0;
  std::mutex mutex_;  // guards the members below
  std::unordered_map<const void*, Pages> buffers_;
  IntervalTree<> host_ranges_;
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

API_AVAILABLE_END
}  // namespace ferrule::metal
