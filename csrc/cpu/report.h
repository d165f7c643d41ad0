// Where the kernels of one submission report to the host.
#pragma once

#include "core/base/abi.h"

namespace ferrule::cpu {

// `fr_main` gets a pointer to this, as the FrReport of kernels/cpu/abi.h. It starts zeroed, except
// for `prints`. Add a field at the end of both structs, and read it in CpuBackend::finish.
struct KernelReport {
  Fault fault;
  PrintLog* prints;  // null unless the submission prints
};

}  // namespace ferrule::cpu
