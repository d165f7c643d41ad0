// How a dispatch's arguments reach its kernel: constant memory, and addresses in a table.
//
// Array n is at slot n. A generated kernel finds its argument block (core/base/abi.h) at
// kBlockSlot; a native one finds scalar n at slot n, which points into that block.
#pragma once

#include <array>
#include <cstring>

#include "core/seam/batch.h"
#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Hands out 16-byte-aligned constants from memory that the caller has sized with `footprint`.
class ConstantWriter {
 public:
  explicit ConstantWriter(const Memory& memory) : host_(memory.host), address_(memory.address) {}

  static constexpr size_t footprint(size_t nbytes) { return round_up(nbytes, 16); }
  static size_t footprint(const Signature& signature) {
    return footprint(signature.words * sizeof(Word));
  }

  // Each returns the GPU address of its copy.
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

  // Leaves room for the GPU to write in.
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

// Calls `bind(slot, address, array)` for each slot of a dispatch whose block's copy is at `copy`.
// `array` is the parameter's range, or null if the address lies in that copy.
template <class Bind>
void for_each_slot(const Batch& batch, const Command& command, const Word* block,
                   uint64_t block_address, Bind&& bind) {
  const Signature& signature = command.pipeline->signature;
  const Binding* binding = batch.bindings_of(command).data();
  size_t slot = 0;
  for (const Parameter& parameter : signature.parameters) {
    if (parameter.is_array()) {
      const Range* array = &batch.ranges[(binding++)->range];
      // An empty array may point at no buffer, which Metal refuses. Any valid address will do.
      const bool empty = block[parameter.word + 1] == 0;
      bind(slot, empty ? block_address : block[parameter.word], empty ? nullptr : array);
    } else if (signature.native) {
      bind(slot, block_address + parameter.word * sizeof(Word), nullptr);
    }
    ++slot;
  }
  if (!signature.native) bind(kBlockSlot, block_address, nullptr);
}

// What Metal is told of a dispatch's shape.
struct Geometry {
  Geometry(const Signature& signature, const Word* block);

  // Metal takes lengths in multiples of 16, and 0 would leave the array unbound.
  static uint64_t threadgroup_length(Word nbytes) { return round_up(nbytes ? nbytes : 1, 16); }

  bool counts_threads;  // so edge groups are partial; otherwise `grid` counts groups
  MTLSize grid, group;
  std::span<const Word> threadgroup_bytes;
};

// An argument table that knows what it holds. Metal captures the slots at each dispatch, so one
// table can be rewritten for the next.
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
    slots_[slot] = ~tensor._impl;  // which no address is
    [table_ setResource:tensor atBufferIndex:slot];
  }
  // `copy` is where the GPU finds the command's argument block.
  void bind(const Batch& batch, const Command& command, const Word* block, uint64_t block_address);

  id<MTL4ArgumentTable> native() const { return table_; }

 private:
  id<MTL4ArgumentTable> table_;
  std::array<uint64_t, kMaxSlots> slots_{};
};

API_AVAILABLE_END
}  // namespace ferrule::metal
