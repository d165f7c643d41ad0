// The limits that a container puts on this process, from Linux's control groups, v1 and v2.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ferrule {

// The process's cgroups and their ancestors. Each call reads their files again, and returns the
// tightest limit. With no limit, as on macOS, the result is the largest value of its type.
class Cgroups {
 public:
  static const Cgroups& own();
  // For tests, before any device is opened: /proc and /sys are looked for under `root`.
  static void mock(const std::string& root);

  // In cores, rounded up.
  unsigned cpu_quota() const;
  // In bytes, including the swap that the cgroup may use.
  uint64_t memory_limit() const noexcept;
  // How many more bytes may be touched before the OOM killer runs. The page cache can be reclaimed,
  // but measuring it is slow, so it counts as room only if the room is otherwise below `enough`.
  uint64_t memory_room(uint64_t enough) const noexcept;

 private:
  struct MemoryFiles {
    bool is_v1;  // in cgroup v1, `swap_limit` and `swap_usage` count memory plus swap
    std::string limit, usage, swap_limit, swap_usage, statistics;
    std::string kernel_usage = {};  // v1 only, whose statistics omit reclaimable slab memory
  };

  explicit Cgroups(const std::string& root);
  static Cgroups& instance();
  uint64_t limit_of(const MemoryFiles& files) const noexcept;

  std::vector<std::string> cpu_folders_;
  std::vector<MemoryFiles> memory_files_;
  uint64_t host_swap_;
};

}  // namespace ferrule
