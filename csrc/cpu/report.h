// Where the kernels of one submission report to the host.
#pragma once

#include "core/base/abi.h"
#include "core/base/error.h"

namespace ferrule::cpu {

// `fr_main` gets a pointer to this, as the FrReport of kernels/cpu/abi.h. It starts zeroed, except
// for `prints`.
struct KernelReport {
  Fault fault;
  PrintLog* prints;  // null unless the submission prints
  // What the checker of a debug device found. Kernels do not see this field.
  Failure finding;

  bool has_failed() const { return fault.site || finding; }
};

}  // namespace ferrule::cpu
