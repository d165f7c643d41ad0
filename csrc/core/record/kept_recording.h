// Compacts the recordings that may live long, which belong to tapes and indirect command buffers.
#pragma once

#include "core/pool/pool.h"
#include "core/record/recording.h"

namespace ferrule {

// Makes `recording` hold little more memory than it uses. Its constants are copied out of the
// arena's chunks, since a few bytes would keep a whole chunk alive. Its vectors drop the capacity
// that they inherited through RecordingPool. The recording stays valid even if this throws.
void fit_for_keeping(Recording& recording, Pool& pool);

}  // namespace ferrule
