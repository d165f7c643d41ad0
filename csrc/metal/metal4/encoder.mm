#include "metal/metal4/encoder.h"

#include <utility>

#include "metal/metal4/replay.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

namespace {

// The stages that every barrier names, on both sides. A barrier orders only the stages that it
// names, and copies and fills run in the blit stage.
constexpr MTLStages kStages = MTLStageDispatch | MTLStageBlit;
// Metal 3 requires a blit's offsets and size to be multiples of 4 bytes. Metal 4's headers do not
// say, so anything unaligned goes to a builtin kernel.
constexpr uint64_t kBlitAlignment = 4;

Cause metal4_cause(NSError* error) {
  switch (error.code) {
    case MTL4CommandQueueErrorTimeout: return Cause::Timeout;
    case MTL4CommandQueueErrorOutOfMemory: return Cause::OutOfMemory;
    case MTL4CommandQueueErrorNotPermitted:
    case MTL4CommandQueueErrorAccessRevoked: return Cause::Denied;
    default: return Cause::Unknown;
  }
}

}  // namespace

Metal4Encoder::Metal4Encoder(const Context& context, Queue& queue, const MemoryManager& manager,
                             id<MTL4CommandAllocator> allocator)
    : Encoder(context),
      queue_(queue),
      residency_(manager.residency()),
      allocator_(allocator),
      visibility_(manager.may_alias()
                      ? MTL4VisibilityOptionDevice | MTL4VisibilityOptionResourceAlias
                      : MTL4VisibilityOptionDevice) {}

void Metal4Encoder::begin() {
  [queue_.command_buffer beginCommandBufferWithAllocator:allocator_];
  is_open_ = true;
  begin_encoder();
}

void Metal4Encoder::begin_encoder() {
  [encoder_ endEncoding];
  encoder_ = [queue_.command_buffer computeCommandEncoder];
  require(encoder_, Errc::OutOfMemory, "an encoder");
  bound_ = {};
  table_ = nil;
  [encoder_ barrierAfterQueueStages:kStages beforeStages:kStages visibilityOptions:visibility_];
}

void Metal4Encoder::end() {
  [encoder_ endEncoding];
  encoder_ = nil;
  if (std::exchange(is_open_, false)) [queue_.command_buffer endCommandBuffer];
}

void Metal4Encoder::commit(Timeline::Receipt receipt) {
  end();
  residency_.commit();
  // New options for each commit: others report that a reused MTL4CommitOptions gives feedback only
  // for its first commit.
  MTL4CommitOptions* options = [MTL4CommitOptions new];
  [options addFeedbackHandler:^(id<MTL4CommitFeedback> feedback) {
    @autoreleasepool {
      NSError* error = feedback.error;
      receipt.deliver(error, metal4_cause(error), feedback.GPUStartTime, feedback.GPUEndTime);
    }
  }];
  [queue_.queue commit:&queue_.command_buffer count:1 options:options];
}

void Metal4Encoder::barrier() {
  [encoder_ barrierAfterEncoderStages:kStages
                  beforeEncoderStages:kStages
                    visibilityOptions:visibility_];
}

void Metal4Encoder::set_pipeline(id<MTLComputePipelineState> state) {
  [encoder_ setComputePipelineState:state];
}

void Metal4Encoder::set_threadgroup_memory(size_t index, uint64_t nbytes) {
  [encoder_ setThreadgroupMemoryLength:nbytes atIndex:index];
}

void Metal4Encoder::use_table(id<MTL4ArgumentTable> table) {
  if (table != table_) [encoder_ setArgumentTable:table];
  table_ = table;
}

void Metal4Encoder::bind(size_t slot, const Location& location) {
  queue_.table.bind(slot, location);
  use_table(queue_.table.native());
}

bool Metal4Encoder::bind_prepared(const Replay& replay, uint32_t command) {
  id<MTL4ArgumentTable> table = static_cast<const TableReplay&>(replay).table(command);
  if (table) use_table(table);
  return table != nil;
}

void Metal4Encoder::launch(const Geometry& geometry) {
  if (geometry.counts_threads) {
    [encoder_ dispatchThreads:geometry.grid threadsPerThreadgroup:geometry.group];
  } else {
    [encoder_ dispatchThreadgroups:geometry.grid threadsPerThreadgroup:geometry.group];
  }
}

bool Metal4Encoder::blit_copy(const Location& from, const Location& to, uint64_t nbytes) {
  if ((from.address | to.address | nbytes) % kBlitAlignment) return false;
  [encoder_ copyFromBuffer:from.buffer()
              sourceOffset:from.offset()
                  toBuffer:to.buffer()
         destinationOffset:to.offset()
                      size:nbytes];
  return true;
}

bool Metal4Encoder::blit_fill(const Location& to, uint64_t nbytes, uint8_t value) {
  if ((to.address | nbytes) % kBlitAlignment) return false;
  [encoder_ fillBuffer:to.buffer() range:NSMakeRange(to.offset(), nbytes) value:value];
  return true;
}

void Metal4Encoder::execute(Replay& indirect) {
  auto& replay = static_cast<IcbReplay&>(indirect);
  // Two precautions, from another project's notes on hardware. An argument table, once set on an
  // encoder, overrides the ICB's own buffers, so start a new encoder. And an encoder with no
  // pipeline state runs nothing, though the ICB's commands name theirs, so set a placeholder.
  if (table_) begin_encoder();
  use_pipeline(context_.builtins.idle);

  const bool optimizes = std::exchange(replay.wants_optimizing, false);
  for (const IcbReplay::Icb& icb : replay.icbs()) {
    const NSRange whole = NSMakeRange(0, icb.get().size);
    if (optimizes) [encoder_ optimizeIndirectCommandBuffer:icb.get() withRange:whole];
    if (optimizes || &icb != &replay.icbs().front()) barrier();
    [encoder_ executeCommandsInBuffer:icb.get() withRange:whole];
  }
  bound_.pipeline = nil;  // the pipeline state after an ICB is undocumented, so set it again
}

API_AVAILABLE_END
}  // namespace ferrule::metal
