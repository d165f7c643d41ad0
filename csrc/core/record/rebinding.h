// A tape's commands between a rebind and their next use.
#pragma once

#include "core/base/interval_tree.h"
#include "core/record/recording.h"

namespace ferrule {

struct Move {
  const View *from, *to;
};

// Moves change only its ranges, so a run of rebinds costs what they move, and the commands are
// scheduled again once, afterwards.
class Rebinding {
 public:
  Rebinding(Recording recording, uint64_t device);

  // Makes all the moves at once, or refuses and makes none.
  void apply(std::span<const Move> moves);
  // The recording's levels, and the addresses in its argument blocks, are those from before the
  // moves. The user's own barriers knew nothing of the overlaps that the moves have made, so the
  // commands that those touch become Command::kTracked.
  const Recording& finish();

 private:
  // Finds what a move touches without a pass over the whole tape.
  struct Index {
    explicit Index(const Recording& recording);

    IntervalTree<uint32_t> places;  // of the ranges
    std::vector<IntervalTree<uint32_t>::Key> keys;
    std::vector<std::vector<uint32_t>> users;  // the commands of each range
  };

  std::vector<uint32_t> ranges_near(std::span<const Move> moves);
  std::vector<uint32_t> commands_near(std::span<const uint32_t> ranges) const;
  std::vector<bool> newly_overlapping() const;

  Recording recording_;
  const uint64_t device_;
  std::vector<uint64_t> old_begins_;  // of the ranges, if the user placed barriers
  size_t calls_ = 0;
  std::optional<Index> index_;
};

}  // namespace ferrule
