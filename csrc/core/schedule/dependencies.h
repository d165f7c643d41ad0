// A batch as a dependency graph, for backends that run graphs.
#pragma once

#include "core/seam/batch.h"

namespace ferrule {

// For each command, the commands that it must directly follow, which are all earlier in
// `batch.order`. Transitive edges are left out, as far as a bounded search finds them. If the user
// placed barriers, or the edges would far outnumber the commands, the graph is a chain.
std::vector<std::vector<uint32_t>> find_predecessors(const Batch& batch);

// For each command in turn, by Batch::order or else as recorded: how many of the commands before it
// must have ended before it starts, for the sake of the arrays that it reads early
// (Parameter::read_early). The result is empty if no command reads early.
std::vector<uint32_t> find_early_hazards(const Batch& batch, bool as_recorded);

}  // namespace ferrule
