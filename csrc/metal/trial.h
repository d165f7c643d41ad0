// Indirect command buffers have been seen to do nothing on Metal 4, and to report success. So each
// device tries them once before it trusts them.
#pragma once

#include <string>

#include "core/seam/backend.h"

namespace ferrule::metal {

// Runs one chain of dependent dispatches directly and through ICBs, on a backend that nothing else
// uses. Returns what went wrong, or nothing. Throws OutOfMemory, which settles nothing.
std::string compare_indirect_with_direct(Backend& backend);

}  // namespace ferrule::metal
