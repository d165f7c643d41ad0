// Turns what a checked kernel reported into the error that its author reads.
#pragma once

#include "core/base/error.h"
#include "core/seam/batch.h"

namespace ferrule {

// The pipeline with this id, if the batch runs it, and otherwise null.
const Pipeline* find_pipeline(const Batch& batch, uint32_t id);

// `pipeline` is the one that the fault names, or null if there is none.
Error describe_fault(const Fault& fault, const Pipeline* pipeline);

}  // namespace ferrule
