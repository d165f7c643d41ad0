// How the cost of a kernel's thread follows from a dispatch's argument block.
// ferrule/ir/_loop_counts.py builds this, and describes its fields.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "core/base/abi.h"

namespace ferrule {

struct LoopCounts {
  enum class Op : uint8_t;
  // Throws Compile for an unknown name.
  static Op op_named(std::string_view name);

  struct Instruction {
    Op op;
    uint8_t bits;
    bool is_signed;
    std::array<uint64_t, 3> operands;
  };
  struct Loop {
    size_t parent;
    int trips;
    double most_trips, cost;
  };

  // The greater of two costs: of the grid's first thread with each counter at its start, and of its
  // last thread with each counter at its end.
  double cost_of_thread(const Word* block) const;

  std::vector<Instruction> instructions;
  std::vector<Loop> loops;
};

}  // namespace ferrule
