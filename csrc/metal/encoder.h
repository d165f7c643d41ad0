// Translates one submission into an open command buffer: one compute encoder, unless an ICB or
// timestamps call for more.
#pragma once

#include <array>

#include "metal/arguments.h"
#include "metal/builtins.h"
#include "metal/gpu_timer.h"
#include "metal/replay.h"
#include "metal/submission_resources.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

class Encoder {
 public:
  // What the device lends to each encoder in turn.
  struct Context {
    id<MTL4CommandBuffer> command_buffer;
    const Builtins& builtins;
    ArgumentTable& table;
    uint64_t replay_fault;  // see replay.h
    bool may_alias;         // Heap::may_alias
  };

  // How much constant memory encoding `submission` takes.
  static size_t constant_bytes(const Submission& submission);

  // Begins the command buffer, and clears the frame's fault record. The destructor ends it.
  Encoder(const Context& context, const SubmissionResources& resources);
  ~Encoder();

  // Each throws OutOfMemory if Metal gives no encoder.
  void encode(const Submission& submission);
  void encode_timed(const Submission& submission, const GpuTimer& timer);

 private:
  void begin_encoder();
  void end_encoder();
  void barrier();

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
  ConstantWriter constants_;
  uint64_t submission_fault_;
  uint64_t fault_;  // where kernels report

  id<MTL4ComputeCommandEncoder> encoder_;
  // What that encoder was last given, so that repeats are skipped.
  struct BoundState {
    __unsafe_unretained id<MTLComputePipelineState> state = nil;
    __unsafe_unretained id<MTL4ArgumentTable> table = nil;
    std::array<uint64_t, kMaxSlots> threadgroup_bytes{};
    size_t threadgroup_arrays = 0;
  } bound_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
