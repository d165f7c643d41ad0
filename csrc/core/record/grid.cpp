#include "core/record/grid.h"

#include <algorithm>

namespace ferrule {
namespace {

std::string text(const Dim3& size) {
  return concat("(", size[0], ", ", size[1], ", ", size[2], ")");
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Pipeline& pipeline,
                                                   const Parts&... parts) {
  fail(Errc::Dispatch, "kernel '", pipeline.name, "': ", parts...);
}

Wide volume(const Dim3& size) { return Wide(size[0]) * size[1] * size[2]; }

// The kernel's own workgroup size, cut down to the device's limits, and to 1 on a y or z axis where
// the grid has only one thread.
Dim3 choose_group(const Pipeline& pipeline, const Limits& limits, const Dim3& threads) {
  Dim3 group = pipeline.signature.workgroup_size;
  if (group[1] == 1 && group[2] == 1) {
    group[0] = std::min<uint64_t>(group[0], pipeline.max_threads);
    return group;
  }
  uint64_t room = pipeline.max_threads;
  for (size_t axis = 0; axis < 3; ++axis) {
    group[axis] = std::min({group[axis], room, limits.max_group_size[axis]});
    if (axis && threads[axis] == 1) group[axis] = 1;
    room /= group[axis];
  }
  return group;
}

}  // namespace

uint64_t to_extent(const Number& number, const Expression* source) {
  if (!number.is_integer || number.integer < 0 || number.integer > kMaxExtent) {
    fail(Errc::Dispatch, "a grid or group extent is ", source ? source->text() + " = " : "",
         number.is_integer || number.real > kMaxExtent ? "" : "the float ", number,
         "; it must be an integer from 0 to ", kMaxExtent,
         number.as_real() > kMaxExtent ? ", so split larger work over several dispatches or axes"
                                       : "");
  }
  return uint64_t(number.integer);
}

void Grid::set(size_t axis, const Expression& extent, const Expression* source) {
  const Number* known = extent.constant();
  extents[axis] = known ? to_extent(*known, source) : 0;
  params[axis] = known ? Expression() : extent;
}

Launch plan_launch(const Pipeline& pipeline, const Limits& limits, const Grid& grid,
                   const Dim3& extents) {
  const Signature& kernel = pipeline.signature;
  const bool in_groups = grid.unit == Grid::Unit::Groups;
  const bool fixed = in_groups || kernel.cooperative;
  const Dim3 group = grid.group ? *grid.group
                     : fixed    ? kernel.workgroup_size
                                : choose_group(pipeline, limits, extents);
  const Wide group_threads = volume(group);
  if (group_threads > pipeline.max_threads) {
    refuse(pipeline, "a group of ", text(group), " has ", Number::of(group_threads),
           " threads, and this pipeline's limit is ", pipeline.max_threads,
           "; use a smaller group");
  }
  if (group_threads == 0) {
    if (in_groups) return {};
    refuse(pipeline, "the group is ", text(group), "; each of its extents must be at least 1");
  }
  if (kernel.cooperative && group != kernel.workgroup_size) {
    refuse(pipeline,
           "it uses shared memory, barriers or SIMD operations, so it runs only in groups ",
           "of its workgroup_size ", text(kernel.workgroup_size), ", not ", text(group));
  }

  Launch launch = {};
  launch.pipeline = pipeline.id;
  launch.cost = grid.cost;
  for (size_t axis = 0; axis < 3; ++axis) {
    const uint32_t extent = uint32_t(extents[axis]), size = uint32_t(group[axis]);
    const uint32_t groups = in_groups || size == 1 ? extent : extent / size + (extent % size != 0);
    const uint64_t whole = uint64_t(groups) * size;
    const uint64_t threads = in_groups || kernel.native ? whole : extent;
    if (size > limits.max_group_size[axis]) {
      refuse(pipeline, "the group is ", text(group), ", and this device's limit is ",
             text(limits.max_group_size), "; use a smaller group");
    }
    if (groups > limits.max_groups[axis]) {
      refuse(pipeline, "axis ", axis, " has ", groups, " groups, and this device's limit is ",
             limits.max_groups[axis], "; put the longest extent on axis 0, or use larger groups");
    }
    if (threads != whole && kernel.cooperative) {
      refuse(pipeline,
             "it uses shared memory, barriers or SIMD operations, so it runs only in whole ",
             "groups of ", text(group), ", but the grid is ", text(extents), "; round axis ", axis,
             " up to ", whole, " threads");
    }
    if (threads > INT32_MAX && !kernel.wide_index && !kernel.native) {
      refuse(pipeline, "axis ", axis, " has ", threads, " threads, and i32 ids reach ", INT32_MAX,
             "; declare the kernel with index=fr.i64");
    }
    launch.threads[axis] = threads;
    launch.groups[axis] = groups;
    launch.group[axis] = size;
  }
  if (const Dim3 groups{launch.groups[0], launch.groups[1], launch.groups[2]};
      volume(groups) > INT64_MAX) {
    refuse(pipeline, "the grid has ", text(groups), " groups, and the limit is 2^63 - 1 in all");
  }
  return launch;
}

void check_threadgroup_memory(const Pipeline& pipeline, const Limits& limits,
                              std::span<const uint64_t> sizes) {
  Wide total = pipeline.signature.shared_bytes;
  for (size_t index = 0; index < pipeline.signature.dynamic_shared; ++index) {
    if (index >= sizes.size() || sizes[index] == 0) {
      refuse(pipeline, "its dynamic shared array ", index, " has no size; give it at least 1 byte ",
             "through threadgroup_memory=[...] or set_threadgroup_memory(", index, ", nbytes)");
    }
    total += (Wide(sizes[index]) + 15) / 16 * 16;
  }
  if (total > limits.max_threadgroup_memory) {
    refuse(pipeline, "its shared arrays take ", Number::of(total),
           " bytes, and this device's limit is ", limits.max_threadgroup_memory,
           "; use smaller tiles");
  }
}

}  // namespace ferrule
