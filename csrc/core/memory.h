// Device memory: what a backend hands out, the buffers that own it, and the pool between them.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace ferrule {

class Backend;
struct NativeTensor;

enum class Placement : uint8_t {
  Device,       // fastest for kernels; the host may have no pointer to it
  HostVisible,  // constants and staging: kernels read it and the host writes it in place
};

// One allocation or import of a backend.
struct Memory {
  uint64_t address = 0;       // of its first byte, as kernels see it; never 0
  std::byte* host = nullptr;  // the same byte for the host, or null
  size_t size = 0;
  void* handle = nullptr;  // the backend's own
  bool zeroed = false;     // it was known to hold zeros when it was handed out
};

// Raw bytes. The last owner to let go, a tensor or a batch in flight, returns them to the pool.
struct Buffer {
  Memory memory;
  size_t nbytes = 0;  // as asked for; `memory` may be larger
  uint64_t device = 0;
  bool read_only = false;
  bool constants = false;                    // a chunk of the arena
  mutable std::atomic<bool> shared = false;  // another library has had it, so it is never pooled
  const NativeTensor* tensor = nullptr;      // see tensor_table.h

  // Where hazard tracking sees it: the host's address if there is one, so that two imports of one
  // memory conflict.
  uint64_t identity() const {
    return memory.host ? reinterpret_cast<uintptr_t>(memory.host) : memory.address;
  }
};

using BufferRef = std::shared_ptr<const Buffer>;

// A run of bytes in a buffer.
struct Span {
  BufferRef buffer;
  size_t offset = 0;
  size_t nbytes = 0;

  uint64_t address() const { return buffer->memory.address + offset; }
  uint64_t begin() const { return buffer->identity() + offset; }
  uint64_t end() const { return begin() + nbytes; }
  bool overlaps(const Span& other) const {
    return nbytes && other.nbytes && begin() < other.end() && other.begin() < end();
  }
};

// Keeps freed memory for reuse. Thread-safe. Buffers keep their pool, and so the backend, alive.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  Pool(std::shared_ptr<Backend> backend, uint64_t device);
  ~Pool();

  // Null unless freed memory of the right size is at hand. It never blocks.
  BufferRef reuse(size_t nbytes, Placement placement);
  // Throws OutOfMemory if the backend has none left even after the pool is emptied.
  BufferRef allocate(size_t nbytes, Placement placement);
  // Takes over what Backend::import or adopt gave. `owner` is dropped once nothing uses the buffer.
  BufferRef wrap(const Memory& memory, bool read_only, std::shared_ptr<void> owner);
  // From `address` to the end of the live buffer that holds it. The buffer is null if none does.
  // Of imports that overlap there, it takes the one that reaches furthest, writable if it can.
  Span resolve(uint64_t address) const;
  // Releases what is cached, and from now on releases freed memory at once.
  void close();
  // Device-placed bytes that live buffers asked for.
  size_t bytes_in_use() const;

 private:
  struct Owned;
  struct Live {
    size_t nbytes;
    std::weak_ptr<const Buffer> buffer;
  };

  BufferRef publish(const Memory& memory, size_t nbytes, Placement placement,
                    std::shared_ptr<void> owner, bool read_only);
  void recycle(Owned& buffer) noexcept;
  void trim(size_t keep_bytes) noexcept;

  const std::shared_ptr<Backend> backend_;
  const uint64_t device_;
  mutable std::mutex mutex_;
  std::multimap<size_t, Memory> free_[2];  // by placement, then size
  std::multimap<uint64_t, Live> live_;     // by address; imports may overlap
  size_t imports_ = 0;
  size_t cached_bytes_ = 0;
  size_t max_cached_bytes_;
  size_t bytes_in_use_ = 0;
};

}  // namespace ferrule
