// A batch together with the places that Params reach.
#pragma once

#include <mutex>
#include <string_view>

#include "core/grid.h"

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
  std::vector<ScalarUse> scalars;  // both by command
  std::vector<GridUse> grids;
  // Every Param that was named, even by a dispatch whose grid was empty.
  std::vector<std::string> names;

  std::span<const Word> block(const Command& command) const;
  // Refuses unless `given` is exactly `names`, in any order.
  void check_names(std::span<const std::string_view> given) const;
  // One submission's `values`. Every use of every Param is checked.
  std::vector<Word> evaluate(const Expression::Values& lookup, const Limits& limits) const;
};

// Reuses the storage of recordings that have ended, so that a steady loop allocates nothing and
// touches no new page. Thread-safe.
class RecordingPool : public std::enable_shared_from_this<RecordingPool> {
 public:
  std::shared_ptr<Recording> take();

 private:
  void give_back(std::unique_ptr<Recording> recording);

  std::mutex mutex_;
  std::vector<std::unique_ptr<Recording>> spare_;
};

}  // namespace ferrule
