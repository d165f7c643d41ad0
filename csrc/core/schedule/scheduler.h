// Gives each command the lowest level that keeps it after every earlier one that it conflicts with.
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
  // The same, and then fills in `order`. A seed other than 0 shuffles the commands of each level.
  void finish(Batch& batch, uint64_t shuffle_seed);
  // How many commands it has taken in.
  size_t seen() const { return seen_; }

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

  // A scope with manual barriers is ordered as one command would be, so where it starts is known
  // only at its end. Until then, its commands' levels count from that start.
  struct ExplicitScope {
    size_t first;  // command
    uint32_t start = 0;
    uint32_t floor = 0, top = 0;  // the level after its last barrier, and its highest
    LevelMap tracked = {};        // of its Command::kTracked commands
  };

  void track(const Range& range);
  uint32_t earliest(const Batch& batch, const Command& command) const;
  void mark(const Batch& batch, const Command& command, uint32_t level);
  void count(Batch& batch, const Command& command);
  void add_to_scope(const Batch& batch, Command& command);
  void close_scope(Batch& batch);

  std::vector<Tracked> tracked_;        // beside Batch::ranges
  std::map<uint64_t, Region> regions_;  // by their end
  LevelMap map_;
  std::optional<ExplicitScope> scope_;
  size_t seen_ = 0;
  uint32_t floor_ = 0;  // the level after the user's last barrier
  uint32_t inner_barriers_ = 0;
};

}  // namespace ferrule
