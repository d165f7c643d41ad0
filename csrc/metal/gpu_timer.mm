#include "metal/gpu_timer.h"

#include <algorithm>

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

GpuTimer::GpuTimer(id<MTLDevice> device)
    : fence_(require([device newFence], Errc::OutOfMemory, "a fence")),
      ticks_per_second_([device queryTimestampFrequency]) {
  MTL4CounterHeapDescriptor* descriptor = [MTL4CounterHeapDescriptor new];
  descriptor.type = MTL4CounterHeapTypeTimestamp;
  descriptor.count = kRoundCommands + 1;
  NSError* error = nil;
  counters_ = [device newCounterHeapWithDescriptor:descriptor error:&error];
  require(counters_, Errc::OutOfMemory, "a counter heap", error);
}

void GpuTimer::write_timestamp(id<MTL4ComputeCommandEncoder> encoder, size_t index) const {
  // Precise, since others report that relaxed timestamps are taken only at an encoder's boundaries.
  [encoder writeTimestampWithGranularity:MTL4TimestampGranularityPrecise
                                intoHeap:counters_
                                 atIndex:index];
}

void GpuTimer::update_fence(id<MTL4ComputeCommandEncoder> encoder) const {
  [encoder updateFence:fence_ afterEncoderStages:kStages];
}

void GpuTimer::resolve(id<MTL4CommandBuffer> command_buffer, size_t count, uint64_t address) const {
  static_assert(sizeof(MTL4TimestampHeapEntry) == sizeof(uint64_t));
  [command_buffer resolveCounterHeap:counters_
                           withRange:NSMakeRange(0, count)
                          intoBuffer:MTL4BufferRange{address, count * sizeof(uint64_t)}
                           waitFence:fence_
                         updateFence:nil];
}

void GpuTimer::read(const uint64_t* timestamps, const Submission& submission) {
  // A timestamp with no work before it reads 0. Use the previous timestamp in its place, so that
  // time never goes back.
  const auto next = [&] {
    latest_ = std::max(latest_, *timestamps++);
    return static_cast<uint64_t>(__uint128_t{latest_} * 1'000'000'000 / ticks_per_second_);
  };
  const std::vector<uint32_t>& order = submission.batch->order;
  uint64_t now = 0;
  for (size_t position = 0; position < order.size(); ++position) {
    const uint64_t begin = position % kRoundCommands == 0 ? next() : now;
    now = next();
    submission.timings[order[position]] = {begin, now};
  }
}

API_AVAILABLE_END
}  // namespace ferrule::metal
