// Where kernels report when they cannot use their own submission's fault record.
#pragma once

#include "core/base/abi.h"

namespace ferrule::metal {

// A device has one, which only the GPU touches once the device is open. It serves two needs:
//
// - The argument blocks of an indirect command buffer outlive any one submission, so they name this
//   `fault`.
// - A kernel finds the print log right after the fault record that its block names. So all the
//   kernels of a submission that prints name this `fault`.
//
// Submissions run one at a time. One that may have written here ends by moving the fault and the
// log into its own SubmissionResources: see Encoder::collect_report.
struct SharedReport {
  Fault fault;
  PrintLog prints;
};

}  // namespace ferrule::metal
