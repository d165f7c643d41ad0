// How a dispatch's arguments reach its kernel. Its argument block (core/base/abi.h) is copied into
// a buffer of constants, and GPU addresses go into the slots of an MTL4ArgumentTable.
//
// Parameter n, if it is an array, is at slot n. A generated kernel reads its scalars from the
// argument block, at kBlockSlot. A native (hand-written) kernel takes parameter n at slot n even if
// it is a scalar; that slot then points to the scalar's word in the block.
#pragma once

#include <array>
#include <cstring>

#include "core/seam/batch.h"
#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// A bump allocator that writes 16-byte-aligned constants into a buffer that it does not own. It
// checks no bounds: the caller sizes the buffer by adding up `footprint`s.
class ConstantWriter {
 public:
  explicit ConstantWriter(const Memory& memory) : host_(memory.host), address_(memory.address) {}

  static constexpr size_t footprint(size_t nbytes) { return round_up(nbytes, 16); }
  static size_t footprint(const Signature& signature) {
    return footprint(signature.words * sizeof(Word));
  }

  // `push` and `push_block` return the GPU address of the copy. `push_block` also stores `fault`,
  // the GPU address of a fault record, in the copy's Launch::fault.
  uint64_t push(const void* data, size_t nbytes) {
    std::memcpy(host_ + used_, data, nbytes);
    return skip(nbytes);
  }
  uint64_t push_block(const Signature& signature, const Word* block, uint64_t fault) {
    auto* launch = reinterpret_cast<Launch*>(host_ + used_);
    const uint64_t address = push(block, signature.words * sizeof(Word));
    launch->fault = fault;
    return address;
  }

  // Reserves `nbytes` for the GPU to write, and returns their GPU address.
  uint64_t skip(size_t nbytes) {
    const uint64_t address = address_ + used_;
    used_ += footprint(nbytes);
    return address;
  }

 private:
  std::byte* const host_;
  const uint64_t address_;
  size_t used_ = 0;
};

// Calls `bind(slot, address, array)` for each slot that a dispatch uses. `block` is its argument
// block on the host, and `block_address` is the GPU's copy. `array` is the range bound to the slot,
// or null if `address` points into the argument block.
template <class Bind>
void for_each_slot(const Batch& batch, const Command& command, const Word* block,
                   uint64_t block_address, Bind&& bind) {
  const Signature& signature = command.pipeline->signature;
  const Binding* binding = batch.bindings_of(command).data();
  size_t slot = 0;
  for (const Parameter& parameter : signature.parameters) {
    if (parameter.is_array()) {
      const Range* array = &batch.ranges[(binding++)->range];
      // An empty array's address may lie in no buffer, which Metal refuses. The kernel never reads
      // through the slot, so bind the argument block instead.
      const bool empty = block[parameter.word + 1] == 0;
      bind(slot, empty ? block_address : block[parameter.word], empty ? nullptr : array);
    } else if (signature.native) {
      bind(slot, block_address + parameter.word * sizeof(Word), nullptr);
    }
    ++slot;
  }
  if (!signature.native) bind(kBlockSlot, block_address, nullptr);
}

// A dispatch's grid, threadgroup size and threadgroup memory, in Metal's terms.
struct Geometry {
  Geometry(const Signature& signature, const Word* block);

  // Metal takes lengths in multiples of 16, and 0 would leave the array unbound.
  static uint64_t threadgroup_length(Word nbytes) { return round_up(nbytes ? nbytes : 1, 16); }

  // True for dispatchThreads: `grid` counts threads, and edge threadgroups are partial. False for
  // dispatchThreadgroups: `grid` counts threadgroups.
  bool counts_threads;
  MTLSize grid, group;
  std::span<const Word> threadgroup_bytes;
};

// Owns an MTL4ArgumentTable, and remembers its slots so as to skip redundant binds. Metal snapshots
// the slots at each dispatch, so one table can be rewritten for the next dispatch. Not thread-safe.
// The constructor throws OutOfMemory.
class ArgumentTable {
 public:
  explicit ArgumentTable(id<MTLDevice> device);

  void bind(size_t slot, uint64_t address) {
    if (slots_[slot] == address) return;
    slots_[slot] = address;
    [table_ setAddress:address atIndex:slot];
  }
  void bind(size_t slot, MTLResourceID tensor) {
    if (slots_[slot] == ~tensor._impl) return;
    slots_[slot] = ~tensor._impl;  // complemented, so that it cannot equal a GPU address
    [table_ setResource:tensor atBufferIndex:slot];
  }
  // Binds all the slots of a dispatch. See `for_each_slot`.
  void bind(const Batch& batch, const Command& command, const Word* block, uint64_t block_address);

  id<MTL4ArgumentTable> native() const { return table_; }

 private:
  id<MTL4ArgumentTable> table_;
  std::array<uint64_t, kMaxSlots> slots_{};
};

API_AVAILABLE_END
}  // namespace ferrule::metal
