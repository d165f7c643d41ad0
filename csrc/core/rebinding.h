// A tape's commands between a rebind and their next use.
#pragma once

#include "core/interval_tree.h"
#include "core/recording.h"

namespace ferrule {

struct Move {
  const View *from, *to;
};

// Moves change only its ranges, so a run of rebinds costs what they move, and the commands are
// scheduled again once, afterwards.
class Rebinding {
 public:
  Rebinding(Recording recording, uint64_t device)
      : recording_(std::move(recording)), device_(device) {}

  // Makes all the moves at once, or refuses and makes none.
  void apply(std::span<const Move> moves);
  // Its levels, and the addresses in its argument blocks, are those from before the moves.
  const Recording& recording() const { return recording_; }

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

  Recording recording_;
  const uint64_t device_;
  size_t calls_ = 0;
  std::optional<Index> index_;
};

}  // namespace ferrule
