// Translates one submission into Metal commands.
#pragma once

#include <array>

#include "metal/arguments.h"
#include "metal/builtins.h"
#include "metal/gpu_timer.h"
#include "metal/replay.h"
#include "metal/submission_resources.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Lives for one submission, on the submitting thread, and owns nothing but its compute encoder. It
// uses one compute encoder, except that an indirect command buffer (ICB) may need a new one, and so
// does each round of timestamps. Levels are separated by encoder barriers.
class Encoder {
 public:
  // The backend's objects, which each Encoder borrows in turn.
  struct Context {
    id<MTL4CommandBuffer> command_buffer;
    const Builtins& builtins;
    ArgumentTable& table;
    const Memory& shared_report;  // holds the device's SharedReport
    bool may_alias;               // see MemoryManager::may_alias
  };

  // The size that SubmissionResources::constants must have for `submission`.
  static size_t constant_bytes(const Submission& submission);

  // Begins the command buffer, and clears the submission's fault record. The destructor ends the
  // command buffer, even after an exception.
  Encoder(const Context& context, const SubmissionResources& resources);
  ~Encoder();

  // Call one of these, once. Both throw OutOfMemory if Metal cannot create a compute encoder.
  void encode(const Submission& submission);
  void encode_timed(const Submission& submission, const GpuTimer& timer);

 private:
  void begin_encoder();
  void end_encoder();
  void barrier();
  // Ends a submission whose kernels wrote to the SharedReport.
  void collect_report();

  void run_levels(const Submission& submission);
  void run(const Submission& submission, uint32_t index);
  void dispatch(const Submission& submission, uint32_t index);
  void execute_indirect(const Submission& range);
  void copy(const CopyArgs& args, const Span& source, const Span& destination);
  void fill(const FillArgs& args, const Span& destination);
  void run_grid_stride(id<MTLComputePipelineState> builtin, const ByteRange& range, uint64_t items);
  void run_builtin(id<MTLComputePipelineState> builtin, uint64_t threads);

  void set_state(id<MTLComputePipelineState> state, id<MTL4ArgumentTable> table);
  void size_threadgroup_memory(std::span<const Word> sizes);

  const Context context_;
  const MTL4VisibilityOptions visibility_;
  const SubmissionResources& resources_;
  ConstantWriter constants_;
  uint64_t submission_fault_;  // the GPU address of this submission's fault record
  // The record that kernels write: `submission_fault_`, or the SharedReport's.
  uint64_t fault_;

  id<MTL4ComputeCommandEncoder> encoder_;
  // The state last set on `encoder_`, so that redundant calls are skipped. The pointers are only
  // compared, so they need not retain.
  struct BoundState {
    __unsafe_unretained id<MTLComputePipelineState> state = nil;
    __unsafe_unretained id<MTL4ArgumentTable> table = nil;
    std::array<uint64_t, kMaxSlots> threadgroup_bytes{};
    size_t threadgroup_arrays = 0;
  } bound_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
