// The Metal 4 path, which metal/paths.h opens.
#pragma once

#include <string>

#include "metal/objc.h"

namespace ferrule::metal {

// Runs the trial of metal/trial.h through indirect command buffers (ICBs). Returns what went wrong,
// or an empty string if ICBs work. Throws OutOfMemory, which says nothing about ICBs.
API_AVAILABLE(macos(26.0)) std::string icb_trial_failure(id<MTLDevice> device);

}  // namespace ferrule::metal
