// Turns what a checked kernel reported into the error that its author reads.
#pragma once

#include "core/base/error.h"
#include "core/seam/batch.h"

namespace ferrule {

Error describe_fault(const Fault& fault, const Batch& batch);

}  // namespace ferrule
