// The state of a tape from a rebind until the tape's next use.
#pragma once

#include "core/base/interval_tree.h"
#include "core/record/recording.h"

namespace ferrule {

// Every binding whose bytes are all in `from` moves to the same offset inside `to`. A binding that
// lies only in the gaps of `from` stays.
struct Move {
  const View *from, *to;
};

// Holds a copy of the tape's recording. A move changes only the copy's ranges, so a series of
// rebinds costs in proportion to what it moves. The commands are scheduled again only once,
// afterwards, and only if the moves have changed which ranges overlap.
class Rebinding {
 public:
  Rebinding(Recording recording, uint64_t device);

  // Makes all the moves at once, or refuses and makes none.
  void apply(std::span<const Move> moves);
  // Whether the ranges overlap just as they did before the moves, so that the schedule holds.
  bool keeps_hazards() const;
  // Only if `keeps_hazards`, and as the last call: the next revision of the original recording.
  std::shared_ptr<const Recording> take_revised();
  // Returns the recording with its moved ranges, for Recorder::append. Its levels and the addresses
  // in its argument blocks are stale. The user's explicit barriers cannot have allowed for overlaps
  // that the moves created, so explicit commands that use such ranges get Command::kTracked.
  const Recording& finish();

 private:
  // Finds what a move touches without a pass over the whole tape.
  struct Index {
    explicit Index(const Recording& recording);

    IntervalTree<uint32_t> places;                  // each range's index, by address
    std::vector<IntervalTree<uint32_t>::Key> keys;  // each range's key in `places`
    std::vector<std::vector<uint32_t>> users;       // the commands that use each range
  };

  // The ranges and the commands that a rebind may touch: without the index, all of them.
  std::vector<uint32_t> ranges_near(std::span<const Move> moves);
  std::vector<uint32_t> commands_near(std::span<const uint32_t> ranges) const;
  std::vector<uint64_t> begins() const;
  std::vector<bool> newly_overlapping(std::span<const uint64_t> before,
                                      std::span<const uint64_t> after) const;

  Recording recording_;
  const uint64_t device_;
  std::vector<uint64_t> old_begins_;  // each range's first address before the moves
  size_t calls_ = 0;
  std::optional<Index> index_;
};

}  // namespace ferrule
