// Where the arrays of one dispatch lie in memory, and which of them need shadow memory.
#pragma once

#include <vector>

#include "core/seam/pipeline.h"
#include "cpu/debug/abi.h"
#include "cpu/debug/shadow.h"

namespace ferrule::cpu::debug {

struct BoundArray {
  const DebugArray* info = nullptr;
  std::vector<uint64_t> extents;
  uint64_t length = 0;
  uint64_t start = 0, end = 0;  // addresses; for a local array, those of thread 0's copy
  // False if no access to it can race: it is local, or the dispatch writes none of its memory.
  bool is_tracked = false;
  Shadow::Cells cells;
  std::vector<Word> storage;  // of a shared array, or of every thread's copy of a local array
  std::vector<Taint> taints;  // for each element of those copies
};

// One for each DebugArray of the kernel. `threads` is the size of a workgroup.
std::vector<BoundArray> bind_arrays(const Signature& signature, const Word* block,
                                    uint32_t threads);

}  // namespace ferrule::cpu::debug
