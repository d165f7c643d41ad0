// Classic Metal's calls for the Encoder.
#pragma once

#include <unordered_map>

#include "metal/encoder.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

// Each command buffer has one concurrent compute encoder, in which kernels also do the copies and
// fills. Our buffers are untracked, so Metal orders nothing by itself, not even one command buffer
// after another: each encoder waits for a fence that the one before it updates.
class ClassicEncoder final : public Encoder {
 public:
  // The backend's objects, which each ClassicEncoder borrows in turn.
  struct Queue {
    id<MTLCommandQueue> queue;
    id<MTLFence> fence;
    bool has_work = false;  // some command buffer has been committed, and so updates the fence
  };

  ClassicEncoder(const Context& context, Queue& queue) : Encoder(context), queue_(queue) {}
  ~ClassicEncoder() { [encoder_ endEncoding]; }

 private:
  void begin() override;
  void commit(Timeline::Receipt receipt) override;
  void barrier() override;
  void set_pipeline(id<MTLComputePipelineState> state) override;
  void set_threadgroup_memory(size_t index, uint64_t nbytes) override;
  void bind(size_t slot, const Location& location) override;
  void declare(const Memory& memory, bool written) override;
  void launch(const Geometry& geometry) override;

  Queue& queue_;
  id<MTLCommandBuffer> command_buffer_;
  id<MTLComputeCommandEncoder> encoder_;
  // What the open encoder knows already: each slot's address, and each buffer's declared usage.
  std::array<uint64_t, kMaxSlots> addresses_{};
  std::unordered_map<const void*, MTLResourceUsage> usages_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
