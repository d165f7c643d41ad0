// Device memory: what a backend hands out, and the buffers that own it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/base/footprint.h"

namespace ferrule {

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

// Raw bytes, shared by tensors and batches. They return to the pool with the last reference.
struct Buffer {
  Memory memory;
  size_t nbytes = 0;  // as asked for; `memory` may be larger
  uint64_t device = 0;
  bool read_only = false;
  bool constants = false;                    // host-visible: constants or a staged write
  mutable std::atomic<bool> shared = false;  // exported to another library, so never pooled
  const NativeTensor* tensor = nullptr;      // see tensor_table.h

  // The address that hazard tracking uses. It is the host address if there is one, so that two
  // imports of the same memory conflict even if their device addresses differ.
  uint64_t identity() const {
    return memory.host ? reinterpret_cast<uintptr_t>(memory.host) : memory.address;
  }
};

using BufferRef = std::shared_ptr<const Buffer>;

// A run of bytes in a buffer. For a strided view it is the bounding range, from the first byte to
// the last. Hazards, host guards and `overlaps` go by that range, which is safe and quick.
struct Span {
  BufferRef buffer;
  size_t offset = 0;
  size_t nbytes = 0;
  FootprintRef footprint = {};  // set only if the view leaves gaps in the range

  // `address` is for kernels. `begin` and `end` are for hazard tracking: see Buffer::identity.
  uint64_t address() const { return buffer->memory.address + offset; }
  uint64_t begin() const { return buffer->identity() + offset; }
  uint64_t end() const { return begin() + nbytes; }
  bool overlaps(const Span& other) const {
    return nbytes && other.nbytes && begin() < other.end() && other.begin() < end();
  }

  // These two are exact to the byte: gaps do not count.
  bool shares_a_byte(const Span& other) const {
    if (!overlaps(other)) return false;
    return !(footprint || other.footprint) || bytes().meets(begin(), other.bytes(), other.begin());
  }
  bool holds(const Span& inner) const {
    if (inner.begin() < begin() || inner.end() > end()) return false;
    return !footprint || !inner.nbytes || footprint->holds(begin(), inner.bytes(), inner.begin());
  }
  Footprint bytes() const { return Footprint::of(footprint, nbytes); }
};

}  // namespace ferrule
