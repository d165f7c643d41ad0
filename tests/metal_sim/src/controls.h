// The values behind metal_sim.h, and what happens when a rule of Metal is broken.
#pragma once

#include <atomic>
#include <cstdint>
#include <sstream>
#include <string>

namespace sim {

#define METAL_SIM_CONTROLS(X) \
  X(seed, 1)                  \
  X(hold, 0)                  \
  X(feedback_delay_us, 0)     \
  X(fail_commit, 0)           \
  X(failure_code, 1)          \
  X(watchdog, 0)              \
  X(sample_groups, 0)         \
  X(broken_metal4, 0)         \
  X(broken_classic, 0)        \
  X(has_compiler, 1)          \
  X(unified_memory, 1)        \
  X(gpu_cores, 8)             \
  X(signal_after_failure, 0)  \
  X(refuse_object, 0)         \
  X(lenient, 0)               \
  X(subnormals, 0)            \
  X(broken_icbs, 0)           \
  X(icb_max_threads, 1024)    \
  X(tensor_ops, 1)            \
  X(matrix_layout, 0)         \
  X(macos, 2700)              \
  X(has_gpu, 1)               \
  X(has_metal4, 1)            \
  X(simd_width, 32)           \
  X(read_only_pages, 1)       \
  X(memory_mib, 16384)        \
  X(live_objects, 0)          \
  X(commits, 0)               \
  X(residency_commits, 0)     \
  X(address_binds, 0)         \
  X(table_sets, 0)            \
  X(pipeline_sets, 0)         \
  X(repeated_calls, 0)        \
  X(queue_barriers, 0)        \
  X(encoder_barriers, 0)      \
  X(blits, 0)                 \
  X(dispatches, 0)            \
  X(allocators, 0)            \
  X(fence_waits, 0)           \
  X(alias_barriers, 0)        \
  X(cold_commits, 0)          \
  X(products, 0)              \
  X(most_products, 0)         \
  X(icb_commands, 0)          \
  X(icb_optimizes, 0)

struct Controls {
#define X(name, initial) std::atomic<long> name{initial};
  METAL_SIM_CONTROLS(X)
#undef X
};

extern Controls controls;

// True on the n-th call after `countdown` was set to n.
inline bool countdown_expires(std::atomic<long>& countdown) {
  return countdown > 0 && --countdown == 0;
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// Where real Metal might corrupt memory or carry on, the stand-in prints the broken rule and
// aborts.
[[noreturn]] void violation(const std::string& message);

template <class... Parts>
void require(bool rule_is_kept, const Parts&... otherwise) {
  if (!rule_is_kept) [[unlikely]]
    violation(text(otherwise...));
}

}  // namespace sim
