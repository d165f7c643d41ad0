// Where a device's buffers come from, and where their memory waits to be used again.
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
// It keeps freed memory up to a sixteenth of the device's, and never more than a quarter of the
// host memory or address space that the process could otherwise take. What two sweeps find unused
// is released.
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
  // Null unless freed memory of the right size is at hand. It never blocks. Check the size first.
  BufferRef reuse(size_t nbytes, Placement placement);
  // Throws OutOfMemory if the backend has none left even after the pool is emptied.
  BufferRef allocate(size_t nbytes, Placement placement);
  // Takes over what Backend::import or adopt gave. `owner` is dropped once nothing uses the buffer.
  BufferRef wrap(const Memory& memory, bool read_only, std::shared_ptr<void> owner);
  // From `address` to the end of the live buffer that holds it. The buffer is null if none does.
  // Of imports that overlap there, it takes the one that reaches furthest, writable if it can.
  Span resolve(uint64_t address);

  // For the timer's thread. Memory ages only if the device is `idle`, since releasing some may
  // stall running work. Says whether any was released for its age.
  bool sweep(bool idle);
  // Returns once the system has all that was pooled, and all that the backend kept.
  void empty();
  // Releases what is pooled, and from now on releases freed memory at once.
  void close();
  Usage usage() const;

 private:
  struct Owned;
  struct Freed {
    Memory memory;
    uint64_t sweeps;  // how many there had been when it was freed
  };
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
  size_t pooled_bytes(bool host_only) const;
  Memory acquire(size_t size, Placement placement);
  void release(const Memory& memory, Placement placement) noexcept;
  BufferRef publish(const Memory& memory, size_t nbytes, Placement placement,
                    std::shared_ptr<void> owner, bool read_only);
  void recycle(Owned& buffer) noexcept;
  bool shelve(const Owned& buffer) noexcept;
  void trim(size_t keep_bytes, bool host_only = false) noexcept;
  void leave_room_on_host() noexcept;

  const std::shared_ptr<Backend> backend_;
  const uint64_t device_, max_buffer_bytes_;
  const bool uses_host_memory_;
  const std::shared_ptr<SweepTimer> timer_;
  mutable std::mutex mutex_;
  Shelf shelves_[2];               // by placement
  std::map<uint64_t, Live> live_;  // the pool's own device-placed buffers, by address
  Imports imports_[2];             // the writable ones, and the read-only
  size_t max_pooled_bytes_;
  size_t bytes_in_use_ = 0;
  uint64_t sweeps_ = 0;
  // What was pooled when the host's room was last measured, and what was acquired since.
  size_t pooled_when_measured_ = 0, acquired_since_ = 0;
};

}  // namespace ferrule
