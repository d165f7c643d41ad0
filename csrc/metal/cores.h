// The number of the GPU's cores, which Metal does not report and the I/O Registry does.
#pragma once

#include <cstdint>

namespace ferrule::metal {

// A virtual machine has no entry for its GPU. It gets 7, the fewest cores of any M-series GPU.
uint32_t gpu_cores();

}  // namespace ferrule::metal
