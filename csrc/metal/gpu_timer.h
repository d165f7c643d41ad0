// Times commands with a counter heap.
//
// A heap is small and a process gets few, so one is used in rounds: a stamp, then a stamp after
// each command, and the GPU copies them out to the submission's Frame before the next round begins.
#pragma once

#include "core/seam/batch.h"
#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

class GpuTimer {
 public:
  static constexpr size_t kRoundCommands = 4095;

  explicit GpuTimer(id<MTLDevice> device);

  // What a batch's stamps take once copied out.
  static size_t bytes_for(const Batch& batch) {
    const size_t commands = batch.commands.size();
    return (commands + (commands + kRoundCommands - 1) / kRoundCommands) * sizeof(uint64_t);
  }

  // One round. `stop` is its encoder's last call, and `copy_out` follows that encoder.
  void write_timestamp(id<MTL4ComputeCommandEncoder> encoder, size_t index) const;
  void update_fence(id<MTL4ComputeCommandEncoder> encoder) const;
  void resolve(id<MTL4CommandBuffer> command_buffer, size_t count, uint64_t address) const;

  // Fills in `submission.timings`. Submissions come here in order.
  void read(const uint64_t* timestamps, const Submission& submission);

 private:
  id<MTL4CounterHeap> counters_;
  id<MTLFence> fence_;
  const uint64_t ticks_per_second_;
  uint64_t latest_ = 0;  // in ticks
};

API_AVAILABLE_END
}  // namespace ferrule::metal
