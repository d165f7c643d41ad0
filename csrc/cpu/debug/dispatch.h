// Runs a dispatch on a debug device: one thread at a time, in a fixed order, under a Checker.
#pragma once

#include "core/seam/pipeline.h"
#include "cpu/report.h"

namespace ferrule::cpu::debug {

// The pipeline must have Signature::debug. The first thing that goes wrong is put in `report`,
// unless that has a failure already. No other kernel may run meanwhile.
void run_dispatch(const Pipeline& pipeline, const Word* block, KernelReport& report);

}  // namespace ferrule::cpu::debug
