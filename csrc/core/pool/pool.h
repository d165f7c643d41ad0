// A device's caching allocator: it makes buffers, and keeps their freed memory for reuse.
#pragma once

#include <map>
#include <mutex>

#include "core/base/interval_tree.h"
#include "core/pool/sweep_timer.h"
#include "core/seam/memory.h"

namespace ferrule {

class Backend;

// Thread-safe. Buffers keep their pool, and so the backend, alive.
//
// The pool keeps at most a sixteenth of the device's memory, and at most a quarter of the host
// memory or address space that the process could otherwise take. A block that stays unused for two
// sweeps of an idle device is released.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  struct Usage {
    size_t in_use;  // device-placed bytes that live buffers asked for
    size_t pooled;
  };

  Pool(std::shared_ptr<Backend> backend, uint64_t device, uint64_t max_buffer_bytes,
       std::shared_ptr<SweepTimer> timer);
  ~Pool();

  // Throws OutOfMemory for a size that no buffer of this device can have.
  void check_size(size_t nbytes) const {
    if (nbytes > max_buffer_bytes_) refuse_size(nbytes);
  }
  // A buffer from pooled memory, or null. It never calls the backend. Call `check_size` first.
  BufferRef reuse(size_t nbytes, Placement placement);
  // Throws OutOfMemory if the backend has none left even after the pool is emptied.
  BufferRef allocate(size_t nbytes, Placement placement);
  // Makes a buffer of memory from Backend::import or adopt. `owner` is dropped with the buffer.
  BufferRef wrap(const Memory& memory, bool read_only, std::shared_ptr<void> owner);
  // The span from `address` to the end of the live buffer that contains it. The span's buffer is
  // null if there is none. Among imports that contain the address, it picks the import that ends
  // last, and in a tie the writable import.
  Span resolve(uint64_t address);

  // Called by the queue's monitor. Blocks age only while the device is `idle`, since releasing
  // memory may stall running work. Returns whether any block was released for its age.
  bool sweep(bool idle);
  // Releases all pooled memory and the backend's caches, and waits until the system has them back.
  void empty();
  // Releases what is pooled, and from now on releases freed memory at once.
  void close();
  Usage usage() const;

 private:
  struct Owned;
  struct Freed {
    Memory memory;
    uint64_t sweeps;  // the value of `sweeps_` when the block was freed
  };
  // The freed blocks of one Placement.
  struct Shelf {
    std::multimap<size_t, Freed> blocks;  // by size class, and then oldest first
    size_t nbytes = 0;
  };
  using Live = std::weak_ptr<const Buffer>;
  using Imports = IntervalTree<Live>;

  [[noreturn]] void refuse_size(size_t nbytes) const;
  bool on_host(Placement placement) const {
    return uses_host_memory_ || placement == Placement::HostVisible;
  }
  size_t pooled_bytes(bool host_only) const;  // needs `mutex_` held
  // Allocates from the backend, within the process's limits.
  Memory acquire(size_t size, Placement placement);
  void release(const Memory& memory, Placement placement) noexcept;
  // Makes the Buffer, and registers it for `resolve`.
  BufferRef publish(const Memory& memory, size_t nbytes, Placement placement,
                    std::shared_ptr<void> owner, bool read_only);
  void recycle(Owned& buffer) noexcept;
  // Keeps the buffer's memory for reuse, or returns false. Needs `mutex_` held.
  bool shelve(const Owned& buffer) noexcept;
  // Releases pooled blocks, largest first, until at most `keep_bytes` are pooled.
  void trim(size_t keep_bytes, bool host_only = false) noexcept;
  // Measures the process's free memory and address space, and trims the pool to its share of them.
  void leave_room_on_host() noexcept;

  const std::shared_ptr<Backend> backend_;
  const uint64_t device_, max_buffer_bytes_;
  const bool uses_host_memory_;
  const std::shared_ptr<SweepTimer> timer_;
  mutable std::mutex mutex_;
  Shelf shelves_[2];               // by placement
  std::map<uint64_t, Live> live_;  // the pool's own device-placed buffers, by address
  Imports imports_[2];             // indexed by Buffer::read_only
  size_t max_pooled_bytes_;
  size_t bytes_in_use_ = 0;
  uint64_t sweeps_ = 0;
  // The bytes pooled when `leave_room_on_host` last ran, and the bytes acquired since then.
  size_t pooled_when_measured_ = 0, acquired_since_ = 0;
};

}  // namespace ferrule
