// The shape of a dispatch, and the checks that turn it into a Launch.
#pragma once

#include <optional>
#include <span>

#include "core/record/param.h"
#include "core/seam/backend.h"

namespace ferrule {

inline constexpr uint64_t kMaxExtent = UINT32_MAX;

struct Grid {
  enum class Unit : uint8_t { Threads, Groups };

  Unit unit = Unit::Threads;
  Dim3 extents{1, 1, 1};
  std::optional<Dim3> group = {};         // by default, the kernel's workgroup size
  std::array<Expression, 3> params = {};  // where set, gives that axis's extent at replay
  uint32_t cost = 0;                      // for Launch::cost

  static Grid threads(uint64_t count) { return {.extents = {count, 1, 1}}; }
  // An extent that still depends on a Param goes in `params`, and is 0 in `extents`.
  void set(size_t axis, const Expression& extent, const Expression* source = nullptr);
  bool varies() const { return params[0] || params[1] || params[2]; }
};

// Refuses anything but an integer from 0 to kMaxExtent. `source`, if given, is the Param expression
// that `number` came from, for the error message.
uint64_t to_extent(const Number& number, const Expression* source = nullptr);

inline void check_pipeline(const Pipeline& pipeline, uint64_t device) {
  if (pipeline.device == device) return;
  fail(Errc::Dispatch, "pipeline '", pipeline.name,
       "' belongs to another device; pass the kernel itself, or this device's pipeline of it");
}

// Checks `extents`, in the grid's unit and with its group, against the kernel and the device.
Launch plan_launch(const Pipeline& pipeline, const Limits& limits, const Grid& grid,
                   const Dim3& extents);

// Checks the sizes of the kernel's dynamic shared arrays. A size of 0 means that it was not set.
void check_threadgroup_memory(const Pipeline& pipeline, const Limits& limits,
                              std::span<const uint64_t> sizes);

}  // namespace ferrule
