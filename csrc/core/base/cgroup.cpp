#include "core/base/cgroup.h"

#include <algorithm>
#include <climits>
#include <fstream>
#include <set>
#include <sstream>

#include "core/base/small_file.h"

namespace ferrule {
namespace {

// v1 writes "no limit" as a number near 2^63.
constexpr uint64_t kNoLimitFrom = uint64_t{1} << 62;

// Whether the comma-separated `names` include `name`.
bool lists(const std::string& names, const std::string& name) {
  return ("," + names + ",").find("," + name + ",") != std::string::npos;
}

// The folder at which a cgroup hierarchy is mounted, and the cgroup that this folder shows.
struct Mount {
  std::string folder, group;
};

// An empty `controller` stands for v2's one hierarchy.
std::vector<Mount> mounts_of(const std::string& root, const std::string& controller) {
  std::vector<Mount> mounts{{"/sys/fs/cgroup" + (controller.empty() ? "" : "/" + controller), "/"}};
  std::ifstream table(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    std::istringstream words(line);
    std::string word, type, options;
    Mount mount;
    words >> word >> word >> word >> mount.group >> mount.folder;
    while (words >> word && word != "-") {
    }
    words >> type >> word >> options;
    if (controller.empty() ? type == "cgroup2" : type == "cgroup" && lists(options, controller)) {
      mounts.push_back(mount);
    }
  }
  return mounts;
}

std::string group_of(const std::string& root, const std::string& controller) {
  std::ifstream table(root + "/proc/self/cgroup");
  for (std::string id, names, group; std::getline(table, id, ':') &&
                                     std::getline(table, names, ':') &&
                                     std::getline(table, group);) {
    if (lists(names, controller)) return group;
  }
  return "/";
}

// The folders that hold `file`, among those of the process's cgroup and its ancestors. In a
// container the top of the mount is the container's own cgroup, and higher cgroups are hidden.
std::set<std::string> folders_with(const std::string& root, const std::string& controller,
                                   const char* file) {
  std::set<std::string> found;
  const std::string own = group_of(root, controller) + "/";
  for (const auto& [top, group] : mounts_of(root, controller)) {
    const std::string above = group == "/" ? "" : group;
    std::string below = own.starts_with(above + "/") ? own.substr(above.size()) : "/";
    if (below.starts_with("/../")) below = "/";
    while (!below.empty()) {
      below.erase(below.rfind('/'));
      const std::string folder = root + top + below + "/";
      if (!below.ends_with('/') && access((folder + file).c_str(), R_OK) == 0) found.insert(folder);
    }
  }
  return found;
}

uint64_t limit_in(const std::string& file) {
  const uint64_t limit = SmallFile(file.c_str()).number().value_or(UINT64_MAX);
  return limit < kNoLimitFrom ? limit : UINT64_MAX;
}

uint64_t usage_in(const std::string& file) { return SmallFile(file.c_str()).number().value_or(0); }

}  // namespace

Cgroups::Cgroups(const std::string& root)
    : host_swap_(SmallFile((root + "/proc/meminfo").c_str()).value_of("", "SwapTotal:") << 10) {
  for (const auto& folder : folders_with(root, "", "cpu.max")) cpu_folders_.push_back(folder);
  for (const auto& folder : folders_with(root, "cpu", "cpu.cfs_quota_us")) {
    cpu_folders_.push_back(folder);
  }
  for (const auto& folder : folders_with(root, "", "memory.max")) {
    const std::string stem = folder + "memory.";
    memory_files_.push_back({false, stem + "max", stem + "current", stem + "swap.max",
                             stem + "swap.current", stem + "stat"});
  }
  for (const auto& folder : folders_with(root, "memory", "memory.limit_in_bytes")) {
    const std::string stem = folder + "memory.";
    memory_files_.push_back({true, stem + "limit_in_bytes", stem + "usage_in_bytes",
                             stem + "memsw.limit_in_bytes", stem + "memsw.usage_in_bytes",
                             stem + "stat", stem + "kmem.usage_in_bytes"});
  }
}

// Never destroyed: our threads may outlive the program's statics.
Cgroups& Cgroups::instance() {
  static Cgroups& found = *new Cgroups("");
  return found;
}

const Cgroups& Cgroups::own() { return instance(); }

void Cgroups::mock(const std::string& root) { instance() = Cgroups(root); }

unsigned Cgroups::cpu_quota() const {
  uint64_t cores = UINT_MAX;
  const auto limit_to = [&](std::optional<uint64_t> quota, std::optional<uint64_t> period) {
    if (quota > 0u && period > 0u) cores = std::min(cores, (*quota - 1) / *period + 1);
  };
  for (const std::string& folder : cpu_folders_) {
    const SmallFile both((folder + "cpu.max").c_str());
    limit_to(both.number(0), both.number(1));
    limit_to(SmallFile((folder + "cpu.cfs_quota_us").c_str()).number(),
             SmallFile((folder + "cpu.cfs_period_us").c_str()).number());
  }
  return unsigned(cores);
}

uint64_t Cgroups::limit_of(const MemoryFiles& files) const noexcept {
  const uint64_t memory = limit_in(files.limit);
  if (memory == UINT64_MAX || host_swap_ == 0) return memory;
  const uint64_t swap = limit_in(files.swap_limit);
  return files.is_v1 ? std::min(swap, memory + host_swap_) : memory + std::min(swap, host_swap_);
}

uint64_t Cgroups::memory_limit() const noexcept {
  uint64_t least = UINT64_MAX;
  for (const MemoryFiles& files : memory_files_) least = std::min(least, limit_of(files));
  return least;
}

uint64_t Cgroups::memory_room(uint64_t enough) const noexcept {
  uint64_t least = UINT64_MAX;
  for (const MemoryFiles& files : memory_files_) {
    const uint64_t limit = limit_of(files);
    if (limit == UINT64_MAX) continue;
    const uint64_t memory = usage_in(files.usage);
    const uint64_t swap = host_swap_ ? usage_in(files.swap_usage) : 0;
    uint64_t used = files.is_v1 ? std::max(memory, swap) : memory + swap;
    if (limit - std::min(used, limit) < enough) {
      const SmallFile statistics(files.statistics.c_str());
      const char* prefix = files.is_v1 ? "total_" : "";  // "total_" includes child cgroups
      for (const char* name : {"active_file", "inactive_file", "slab_reclaimable"}) {
        used -= std::min(used, statistics.value_of(prefix, name));
      }
      if (files.is_v1) used -= std::min(used, usage_in(files.kernel_usage));
    }
    least = std::min(least, limit - std::min(used, limit));
  }
  return least;
}

}  // namespace ferrule
