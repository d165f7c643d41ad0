// Metal 4's calls for the Encoder.
#pragma once

#include "metal/encoder.h"
#include "metal/metal4/argument_table.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Each command buffer has one compute encoder, except that an indirect command buffer (ICB) may
// need a new one. Metal 4 orders nothing by itself, not even one commit after another, so each
// encoder starts with a barrier on the whole queue.
class Metal4Encoder final : public Encoder {
 public:
  // The backend's objects, which each Metal4Encoder borrows in turn.
  struct Queue {
    id<MTL4CommandQueue> queue;
    // Begun again after each commit. The encoded commands live in the allocator.
    id<MTL4CommandBuffer> command_buffer;
    ArgumentTable table;
  };

  Metal4Encoder(const Context& context, Queue& queue, const MemoryManager& manager,
                id<MTL4CommandAllocator> allocator);
  ~Metal4Encoder() { end(); }

 private:
  void begin() override;
  void commit(Timeline::Receipt receipt) override;
  void barrier() override;
  void set_pipeline(id<MTLComputePipelineState> state) override;
  void set_threadgroup_memory(size_t index, uint64_t nbytes) override;
  void bind(size_t slot, const Location& location) override;
  void launch(const Geometry& geometry) override;
  bool bind_prepared(const Replay& replay, uint32_t command) override;
  bool blit_copy(const Location& from, const Location& to, uint64_t nbytes) override;
  bool blit_fill(const Location& to, uint64_t nbytes, uint8_t value) override;
  void execute(Replay& indirect) override;

  void begin_encoder();
  void end();
  void use_table(id<MTL4ArgumentTable> table);

  Queue& queue_;
  Residency& residency_;
  id<MTL4CommandAllocator> allocator_;
  const MTL4VisibilityOptions visibility_;
  bool is_open_ = false;
  id<MTL4ComputeCommandEncoder> encoder_;
  __unsafe_unretained id<MTL4ArgumentTable> table_ = nil;  // the one last set on `encoder_`
};

API_AVAILABLE_END
}  // namespace ferrule::metal
