// Times each command of a profiled submission, with timestamps in an MTL4CounterHeap.
//
// A counter heap holds 4,096 entries and a process may have only 32 heaps, so one heap is reused in
// rounds. A round writes one timestamp, then another after each of up to kRoundCommands commands.
// The GPU then resolves (copies) the timestamps into the submission's constants, before the next
// round overwrites them.
#pragma once

#include "core/seam/batch.h"
#include "metal/objc.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// One for each device. The const methods run on the submitting thread, and `read` runs in `finish`.
// The constructor throws OutOfMemory.
class GpuTimer {
 public:
  static constexpr size_t kRoundCommands = 4095;

  explicit GpuTimer(id<MTLDevice> device);

  // The size of a batch's resolved timestamps: one for each command, and one for each round.
  static size_t bytes_for(const Batch& batch) {
    const size_t commands = batch.commands.size();
    return (commands + (commands + kRoundCommands - 1) / kRoundCommands) * sizeof(uint64_t);
  }

  // The steps of a round. Call `update_fence` just before ending the encoder, and `resolve`, which
  // waits for that fence, just after.
  void write_timestamp(id<MTL4ComputeCommandEncoder> encoder, size_t index) const;
  void update_fence(id<MTL4ComputeCommandEncoder> encoder) const;
  void resolve(id<MTL4CommandBuffer> command_buffer, size_t count, uint64_t address) const;

  // Converts resolved timestamps into `submission.timings`. Call it in the order of submission.
  void read(const uint64_t* timestamps, const Submission& submission);

 private:
  id<MTL4CounterHeap> counters_;
  id<MTLFence> fence_;
  const uint64_t ticks_per_second_;
  uint64_t latest_ = 0;  // the highest timestamp read so far, in ticks
};

API_AVAILABLE_END
}  // namespace ferrule::metal
