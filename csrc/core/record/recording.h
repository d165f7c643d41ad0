// A batch, together with the scalars and grids in it that depend on Params.
#pragma once

#include <mutex>

#include "core/pool/sweep_timer.h"
#include "core/record/grid.h"
#include "core/record/param_names.h"

namespace ferrule {

struct Recording : Batch {
  struct ScalarUse {
    uint32_t command, slot;
    Expression value;
  };
  struct GridUse {
    uint32_t command;
    Grid grid;
  };

  // The argument blocks that vary, with zeros where Params go.
  std::vector<Word> values;
  std::vector<ScalarUse> scalars;  // sorted by command
  std::vector<GridUse> grids;      // likewise
  // Every Param that was named, even by a dispatch whose grid was empty.
  ParamNames names;

  std::span<const Word> block(const Command& command) const;
  // Writes the addresses that the command's ranges have now into `block`, its argument block or a
  // copy of that. The command must not be Indirect. Returns whether any address changed.
  bool write_addresses(const Command& command, Word* block) const;
  // The same for the command's own block.
  bool refresh_addresses(const Command& command);
  // Refreshes a command after a move that keeps the schedule, and counts that in `revisions`.
  void revise(uint32_t command);
  // Returns `values` with the Params filled in, for one submission. Throws if any use of a Param
  // gets a value that it cannot take.
  std::vector<Word> evaluate(const Expression::NumberForName& lookup, const Limits& limits) const;
};

// Reuses the storage of recordings that have ended, so that a steady loop allocates nothing and
// touches no new page. Thread-safe.
class RecordingPool : public std::enable_shared_from_this<RecordingPool> {
 public:
  explicit RecordingPool(std::shared_ptr<SweepTimer> timer) : timer_(std::move(timer)) {}

  std::shared_ptr<Recording> take();
  // Frees the spare recordings, unless one was given back since the last sweep. Returns whether it
  // freed any.
  bool sweep();
  void clear();

 private:
  void give_back(std::unique_ptr<Recording> recording);

  const std::shared_ptr<SweepTimer> timer_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Recording>> spare_;
  bool in_use_ = false;  // a recording was given back since the last sweep
};

}  // namespace ferrule
