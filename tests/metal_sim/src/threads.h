// Runs a grid on the calling thread: one threadgroup at a time, one fiber for each of its threads.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <random>

#include "kernel_abi.h"

namespace sim {

using Random = std::mt19937_64;
using Extent = std::array<uint64_t, 3>;

inline constexpr size_t kMaxThreads = 1024;
inline constexpr size_t kThreadgroupBytes = 32768;

struct Grid {
  Extent threads, group;
};

// Thrown when a kernel touches memory that is unmapped or not resident.
struct PageFault {
  const char* kernel;
  const void* address;
};

extern const Scheduler kScheduler;

// Threadgroups, SIMD groups and lanes run in an order drawn from `random`. Threadgroup memory is
// poisoned before each threadgroup. `threadgroup_bytes` has the length of each threadgroup slot.
// `reach` serves Scheduler::reach. Returns the multiply-adds that matrix instructions did.
long run_grid(const Kernel& kernel, Bindings bindings,
              const std::array<uint32_t, kSlots>& threadgroup_bytes, const Grid& grid,
              const std::function<void*(uint64_t, bool)>& reach, Random& random);

}  // namespace sim
