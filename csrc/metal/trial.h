// The trial of indirect command buffers (ICBs). Another project reports ICBs that do nothing on
// Metal 4 while the commit succeeds. So each device checks ICBs against direct dispatch before its
// first use of one, and dispatches their commands directly if the check fails.
#pragma once

#include <string>

#include "core/seam/backend.h"

namespace ferrule::metal {

// Runs one chain of dependent dispatches directly, through an ICB, and through an optimized ICB.
// `backend` must be new, and used by nothing else. Returns what went wrong, or an empty string if
// the results match. Throws OutOfMemory, which says nothing about ICBs.
std::string compare_indirect_with_direct(Backend& backend);

}  // namespace ferrule::metal
