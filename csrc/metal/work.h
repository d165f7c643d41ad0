// Estimates how long commands take, so that no command buffer runs long enough for macOS's watchdog
// to kill it. Others report limits from under a second to about five.
//
// The unit of work is one operation of one thread, such as a multiply-add. By Apple's figures a GPU
// core can do about 2^37 in a second, and read about 2^33 bytes. So a command buffer at the limit
// takes about a quarter of a second, if its kernels reach half of the peak.
#pragma once

#include <algorithm>
#include <array>

#include "core/seam/batch.h"
#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

// A box of a grid's threadgroups.
struct Slice {
  std::array<uint32_t, 3> first, count;

  static Slice whole(const Launch& launch) {
    return {{}, {launch.groups[0], launch.groups[1], launch.groups[2]}};
  }
};

// Immutable.
class WorkLimit {
 public:
  static constexpr double kPerCore = 0x1p34;
  static constexpr double kPerByte = 8;
  static constexpr double kMostCommands = 0x1p16;

  // The limit is FERRULE_METAL_MAX_WORK, or else kPerCore for each core. Throws Dispatch if that
  // variable is bad.
  explicit WorkLimit(uint32_t cores);

  // The most work in one command buffer. Three things may be above this: a single threadgroup, a
  // dispatch of a native kernel, and the slices of a dispatch that reaches kMostSlices.
  double most() const { return most_; }

  // The work of any command but an Indirect one.
  double of(const Batch& batch, const Command& command, const Word* block) const;

  // Divides a command of `work` into parts within the limit, and calls `visit(part, its work)`.
  // The parts of a dispatch are Slices. The parts of a copy or a fill are (offset, size) in bytes,
  // and each offset is a multiple of 16.
  template <class Visit>
  void for_each_slice(const Command& command, const Launch& launch, double work,
                      Visit&& visit) const {
    // A native kernel reads Metal's own thread ids, which would start from 0 in each slice.
    if (command.pipeline->signature.native) return visit(Slice::whole(launch), work);
    halve(Slice::whole(launch), work, std::max(most_, work / kMostSlices), visit);
  }
  template <class Visit>
  void for_each_run(uint64_t nbytes, double work, Visit&& visit) const {
    const double size = static_cast<double>(nbytes);
    const double fitting = std::clamp(size * (most_ / work), 16.0, kMostRunBytes);
    const uint64_t step = work <= most_ && size <= kMostRunBytes ? nbytes : uint64_t(fitting) & ~15;
    for (uint64_t offset = 0; offset < nbytes; offset += step) {
      const uint64_t run = std::min(step, nbytes - offset);
      visit(offset, run, work * (static_cast<double>(run) / size));
    }
  }

 private:
  // A dispatch that needed more slices would run for hours, so its estimate is probably wrong. Its
  // slices grow instead, which keeps encoding from stalling.
  static constexpr double kMostSlices = 0x1p16;
  static constexpr double kMostRunBytes = 0x1p31;  // a blit of 4 GiB is reported to do nothing

  template <class Visit>
  static void halve(const Slice& slice, double work, double most, Visit& visit) {
    const auto axis = std::ranges::max_element(slice.count) - slice.count.begin();
    if (work <= most || slice.count[axis] == 1) return visit(slice, work);
    Slice low = slice, high = slice;
    low.count[axis] /= 2;
    high.first[axis] += low.count[axis];
    high.count[axis] -= low.count[axis];
    for (const Slice& half : {low, high}) {
      halve(half, work * half.count[axis] / slice.count[axis], most, visit);
    }
  }

  double most_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
