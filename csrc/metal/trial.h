// A short run on a GPU, against answers that the host computes. It decides whether a path is used.
// It also decides whether Metal 4's indirect command buffers (ICBs) are, since another project
// reports ICBs that do nothing while the commit succeeds.
#pragma once

#include <optional>

#include "core/seam/backend.h"

namespace ferrule::metal {

// Runs chains of dependent commands, in two submissions with no wait between them. With `reuse`,
// the middle of each chain is prepared that way. `backend` must be used by nothing else, and its
// last serial is `serial`, which this advances. Returns whether the result is right, and throws
// whatever the backend throws.
bool passes_trial(Backend& backend, uint64_t& serial, std::optional<Reuse> reuse);

}  // namespace ferrule::metal
