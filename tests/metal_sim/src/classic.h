// Classic Metal's queue, command buffers, encoders and fences. They run on the same GPU as Metal
// 4's.
#pragma once

#include "gpu.h"

namespace sim {

id<MTLCommandQueue> new_classic_queue(size_t most_command_buffers);
id<MTLFence> new_fence();

}  // namespace sim
