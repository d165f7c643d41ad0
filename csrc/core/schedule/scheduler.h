// Gives each command the lowest level above every earlier command that it has a hazard with.
// Barriers stand between levels, so there are as many as the longest dependency chain, less one.
#pragma once

#include <map>
#include <optional>

#include "core/schedule/level_map.h"
#include "core/seam/batch.h"

namespace ferrule {

class Scheduler {
 public:
  // Places the commands added since the last call, and brings the batch's counts up to date.
  void advance(Batch& batch);
  // Advances, and fills in Batch::order. A seed other than 0 shuffles the commands of each level.
  void finish(Batch& batch, uint64_t shuffle_seed);
  // How many commands have been placed.
  size_t seen() const { return seen_; }

 private:
  // Most ranges overlap no other. Such a range keeps its levels here, and costs O(1) to use.
  struct RangeState {
    uint64_t begin, end;
    Levels levels;
    bool overlaps = false;  // if so, its levels are in `map_` instead
  };
  // The bytes that one cluster of overlapping ranges covers. A cluster may be a single range.
  struct Region {
    uint64_t begin;
    uint32_t range;  // any range of the cluster
  };

  // An explicit scope is ordered against other commands as if it were one command, so its first
  // level is known only when it closes. Until then, its commands' levels are relative to `start`.
  struct ExplicitScope {
    size_t first;           // the index of its first command
    uint32_t start = 0;     // the lowest level at which it can start, given its commands so far
    uint32_t floor = 0;     // the relative level after its last barrier
    uint32_t top = 0;       // its highest relative level
    LevelMap tracked = {};  // the relative levels of its Command::kTracked commands' ranges
  };

  void add_range(const Range& range);
  // The lowest level that the command's hazards and the user's barriers allow.
  uint32_t earliest(const Batch& batch, const Command& command) const;
  // Notes that the command uses its ranges at `level`, for later commands to be placed after it.
  void mark(const Batch& batch, const Command& command, uint32_t level);
  void count(Batch& batch, const Command& command);
  void add_to_scope(const Batch& batch, Command& command);
  void close_scope(Batch& batch);

  std::vector<RangeState> ranges_;      // one for each of Batch::ranges
  std::map<uint64_t, Region> regions_;  // by their end
  LevelMap map_;
  std::optional<ExplicitScope> scope_;
  size_t seen_ = 0;
  uint32_t floor_ = 0;           // the level after the user's last barrier
  uint32_t inner_barriers_ = 0;  // inside Indirect commands
};

}  // namespace ferrule
