// Indirect command buffers (ICBs) that the host encodes, with their own pipelines and buffers.
#pragma once

#include "commands.h"

namespace sim {

id<MTLIndirectCommandBuffer> new_icb(MTLIndirectCommandBufferDescriptor* descriptor, size_t count);
void execute_icb(id<MTLIndirectCommandBuffer> buffer, NSRange range, Recording& recording);
Command optimize_icb(id<MTLIndirectCommandBuffer> buffer, NSRange range, Recording& recording);

}  // namespace sim
