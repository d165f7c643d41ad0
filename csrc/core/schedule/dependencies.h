// A batch as a graph, for backends that take one.
#pragma once

#include "core/seam/batch.h"

namespace ferrule {

// For each command, those that it must directly follow; all are earlier in `batch.order`. Edges
// that others imply are left out, as far as a bounded search finds them. Where the user placed
// barriers, or the edges would be many more than the commands, the graph is a chain in that order.
std::vector<std::vector<uint32_t>> find_predecessors(const Batch& batch);

}  // namespace ferrule
