// Recordings that may live long: those of tapes and of indirect command buffers.
#pragma once

#include "core/pool/pool.h"
#include "core/record/recording.h"

namespace ferrule {

// Makes `recording` hold little more memory than it uses. Its constants leave the arena's chunks,
// which they would pin, and its lists shrink from the size of an earlier recording's. It does the
// same work afterwards, also if this throws.
void fit_for_keeping(Recording& recording, Pool& pool);

}  // namespace ferrule
