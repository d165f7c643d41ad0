// Turns what a checked kernel reported into the error that its author reads.
#pragma once

#include "core/batch.h"
#include "core/error.h"

namespace ferrule {

Error describe_fault(const Fault& fault, const Batch& batch);

}  // namespace ferrule
