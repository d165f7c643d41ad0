// Gives each command the lowest level that keeps it after every earlier one that it conflicts with.
// Barriers stand between levels, so there are as many as the longest dependency chain, less one.
#pragma once

#include <map>

#include "core/batch.h"
#include "core/level_map.h"

namespace ferrule {

class Scheduler {
 public:
  // Places the commands added since the last call, and brings the batch's counts up to date.
  // A scope with manual barriers must be whole.
  void advance(Batch& batch);
  // The same, and then fills in `order`. A seed other than 0 shuffles the commands of each level.
  void finish(Batch& batch, uint64_t shuffle_seed);

 private:
  // Most ranges overlap no other. They keep their levels here, and cost O(1) to use.
  struct Tracked {
    uint64_t begin, end;
    Levels levels;
    bool overlaps = false;  // its levels are in `map_`
  };
  // Bytes that overlapping ranges cover without a gap, or those of a range that overlaps no other.
  struct Region {
    uint64_t begin;
    uint32_t range;  // any one of them
  };

  void track(const Range& range);
  uint32_t earliest(const Batch& batch, const Command& command) const;
  void mark(const Batch& batch, const Command& command, uint32_t level);
  size_t place_manual_scope(Batch& batch, size_t first);
  void place(Batch& batch, Command& command, uint32_t level);

  std::vector<Tracked> tracked_;        // beside Batch::ranges
  std::map<uint64_t, Region> regions_;  // by their end
  LevelMap map_;
  size_t placed_ = 0;
  uint32_t floor_ = 0;  // the level after the user's last barrier
  uint32_t inner_barriers_ = 0;
};

}  // namespace ferrule
