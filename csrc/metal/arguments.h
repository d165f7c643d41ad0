// How a dispatch's arguments reach its kernel. Its argument block (core/base/abi.h) is copied into
// a buffer of constants, behind a BlockHeader.
//
// A generated kernel has only that copy bound, at kBlockSlot, and reaches its arrays through the
// addresses in the block. MSL forbids two bound buffers to overlap, and ferrule's arrays may.
//
// A native (hand-written) kernel takes parameter n at slot n. For a scalar, the slot points to the
// scalar's word in the block.
#pragma once

#include <cstring>

#include "core/seam/batch.h"
#include "metal/objc.h"
#include "metal/work.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

// A byte of an MTLBuffer.
struct Location {
  const Memory* memory;
  uint64_t address;
  size_t constant_bytes = 0;  // if the host wrote constants here, how many
  const NativeTensor* tensor = nullptr;

  static Location start_of(const Memory& memory) { return {&memory, memory.address}; }
  Location operator+(uint64_t offset) const { return {memory, address + offset}; }

  id<MTLBuffer> buffer() const { return (__bridge id<MTLBuffer>)memory->handle; }
  uint64_t offset() const { return address - buffer().gpuAddress; }
  std::byte* host() const { return memory->host + (address - memory->address); }
};

struct alignas(16) BlockHeader {
  std::array<uint32_t, 3> first_group;  // of the Slice, which a kernel adds to Metal's own ids
};

// A bump allocator that writes 16-byte-aligned constants into a buffer that it does not own. It
// checks no bounds: the caller sizes the buffer by adding up `footprint`s.
class ConstantWriter {
 public:
  explicit ConstantWriter(const Memory& memory) : next_(Location::start_of(memory)) {}

  static constexpr size_t footprint(size_t nbytes) { return round_up(nbytes, 16); }
  static size_t footprint(const Signature& signature) {
    return sizeof(BlockHeader) + footprint(signature.words * sizeof(Word));
  }

  Location push(const void* data, size_t nbytes) {
    Location copy = next_;
    std::memcpy(copy.host(), data, nbytes);
    copy.constant_bytes = footprint(nbytes);
    next_.address += copy.constant_bytes;
    return copy;
  }

  // Returns the header's place. `fault`, the GPU address of a fault record, goes in Launch::fault.
  Location push_block(const Signature& signature, const Word* block, const Slice& slice,
                      uint64_t fault) {
    const BlockHeader header{slice.first};
    Location copy = push(&header, sizeof header);
    const Location words = push(block, signature.words * sizeof(Word));
    reinterpret_cast<Launch*>(words.host())->fault = fault;
    copy.constant_bytes += words.constant_bytes;
    return copy;
  }

 private:
  Location next_;
};

// A caller in metal4/ has checked for macOS 26, which clang cannot see from inside the template.
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wunguarded-availability"
// Calls `bind(slot, location)` for each slot that a dispatch uses. `block` is its argument block,
// and `copy` is what `push_block` made of that.
template <class Bind>
void for_each_slot(const Batch& batch, const Command& command, const Word* block,
                   const Location& copy, Bind&& bind) {
  const Signature& signature = command.pipeline->signature;
  if (!signature.native) return bind(kBlockSlot, copy);
  const Binding* binding = batch.bindings_of(command).data();
  size_t slot = 0;
  for (const Parameter& parameter : signature.parameters) {
    const Range* array = parameter.is_array() ? &batch.ranges[(binding++)->range] : nullptr;
    if (!array) {
      const size_t offset = sizeof(BlockHeader) + parameter.word * sizeof(Word);
      bind(slot, Location{copy.memory, copy.address + offset, sizeof(Word)});
    } else if (block[parameter.word + 1] == 0) {
      // An empty array's address may lie in no buffer, which Metal refuses. The kernel never reads
      // through the slot, so any buffer will do.
      bind(slot, Location{copy.memory, copy.address});
    } else {
      const bool is_tensor = parameter.kind == Parameter::Kind::Tensor;
      bind(slot, Location{&array->buffer->memory, block[parameter.word], 0,
                          is_tensor ? array->buffer->tensor : nullptr});
    }
    ++slot;
  }
}
#pragma clang diagnostic pop

// The grid, threadgroup size and threadgroup memory of a slice of a dispatch, in Metal's terms.
struct Geometry {
  static Geometry of(const Signature& signature, const Word* block, const Slice& slice) {
    const Launch& launch = *reinterpret_cast<const Launch*>(block);
    Dim3 threads;
    bool is_partial = false;
    for (size_t axis = 0; axis < 3; ++axis) {
      const uint64_t size = launch.group[axis], whole = slice.count[axis] * size;
      threads[axis] = std::min(whole, launch.threads[axis] - slice.first[axis] * size);
      is_partial |= threads[axis] != whole;
    }
    const auto size = [](const auto& extents) {
      return MTLSizeMake(extents[0], extents[1], extents[2]);
    };
    return {is_partial, is_partial ? size(threads) : size(slice.count), size(launch.group),
            std::span(block + signature.shared_word, signature.dynamic_shared)};
  }

  // Metal takes lengths in multiples of 16, and 0 would leave the array unbound.
  static uint64_t threadgroup_length(Word nbytes) { return round_up(nbytes ? nbytes : 1, 16); }

  // True for dispatchThreads: `grid` counts threads, and edge threadgroups are partial. False for
  // dispatchThreadgroups: `grid` counts threadgroups.
  bool counts_threads;
  MTLSize grid, group;
  std::span<const Word> threadgroup_bytes = {};
};

API_AVAILABLE_END
}  // namespace ferrule::metal
