// Timestamps, from the host's clock. They measure the stand-in and say nothing about a GPU.
#pragma once

#include <chrono>

#include "commands.h"

@interface SimFence : SimResource <MTLFence>
@end

namespace sim {

using Ticks = std::chrono::duration<uint64_t, std::ratio<1, 24'000'000>>;  // an M1's rate

id<MTL4CounterHeap> new_counter_heap(MTL4CounterHeapDescriptor* descriptor, NSError** error);
// A timestamp with no command since the encoder began, or since the last timestamp, reads 0.
Command write_timestamp(id<MTL4CounterHeap> heap, size_t index, bool follows_work,
                        Recording& recording);
Command resolve_timestamps(id<MTL4CounterHeap> heap, NSRange range, MTL4BufferRange destination,
                           Recording& recording);

}  // namespace sim
