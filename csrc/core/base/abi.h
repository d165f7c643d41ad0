// What a kernel sees of a dispatch. kernels/<backend>/abi.h is the device side of this file.
//
// A dispatch has one argument block of 64-bit words:
//
//   Launch                       kLaunchWords words
//   for each parameter, in slot order
//     an array                   address, length in elements, and its extents if its rank is over 1
//       if it is strided         then its strides, in elements
//       if it is also flat       then the extent and the `reciprocal` of each axis but the first
//     a scalar                   its bits, in the low bytes of one word
//   each dynamic shared array    its size in bytes
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace ferrule {

using Word = uint64_t;

struct Launch {
  // Where to report a Fault. The core leaves it 0; a backend sets it in the copy it gives a kernel.
  uint64_t fault;
  uint64_t threads[3];  // the exact grid; edge groups are partial where `group` does not divide it
  uint32_t groups[3];
  uint32_t group[3];
  uint32_t pipeline;  // Pipeline::id, echoed in a Fault and in a PrintLog
  uint32_t cost;      // of a thread, where an op knows better than Signature::cost; otherwise 0

  bool empty() const { return groups[0] == 0 || groups[1] == 0 || groups[2] == 0; }
};

inline constexpr size_t kLaunchWords = sizeof(Launch) / sizeof(Word);
static_assert(sizeof(Launch) == 64);

// The record of a kernel's failed check. It starts zeroed. The first thread that changes `site`
// from 0, with an atomic compare-and-swap, fills in the other fields.
struct Fault {
  // A special `site`: a CPU kernel could not allocate `limit` bytes for a workgroup's state.
  static constexpr uint32_t kNoMemory = UINT32_MAX;

  uint32_t site;  // 1 + the position in Pipeline::sites
  uint32_t pipeline;
  uint64_t index;  // as an unsigned number of Site::index_bits
  uint64_t limit;
  // The global id of the thread. `axes` counts the grid's axes, up to the last that has more than
  // one thread. It is 0 if the kernel did not record the thread, as for an index out of bounds.
  uint64_t thread[3];
  uint64_t axes;
};

// What the kernels of one submission print. It starts with `used` and `dropped` zeroed.
//
// A record is the word `Pipeline::id << 32 | n`, for Signature::formats[n], and then the bits of
// each value in the low bytes of a word. A thread claims a record's words by an atomic add to
// `used`, and writes the record if it starts below kCapacity. Otherwise it adds 1 to `dropped`.
// A thread that finds `used` at kCapacity already does not add to it, so `used` cannot wrap.
struct PrintLog {
  static constexpr uint32_t kCapacity = 1 << 17, kMaxValues = 64;

  uint32_t used, reserved;
  uint64_t dropped;
  Word words[kCapacity + kMaxValues];
};

inline constexpr size_t kMaxSlots = 31;
inline constexpr size_t kMaxRank = 8;
inline constexpr size_t kMaxBlockWords = 640;
static_assert(kMaxBlockWords >= kLaunchWords + kMaxSlots * (2 + 2 * kMaxRank) + kMaxSlots);

// Lets a kernel divide any n below 2^31 by `divisor`, from 2 to 2^31: the quotient is the high 32
// bits of `n * multiplier`, shifted right. The multiplier is the word's low half, and the shift its
// high half. A word of 0 gives the quotient 0.
constexpr Word reciprocal(uint64_t divisor) {
  const uint64_t shift = std::bit_width(divisor - 1) - 1;
  return shift << 32 | ((uint64_t{1} << (32 + shift)) + divisor - 1) / divisor;
}

// A generated kernel has at most 30 parameters, which leaves this slot for its argument block.
inline constexpr size_t kBlockSlot = 30;

}  // namespace ferrule
