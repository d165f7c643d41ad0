#include "indirect.h"

namespace sim {
namespace {

constexpr size_t kMaxCommands = 16384;

struct Entry {
  Dispatch dispatch;
  std::vector<uint64_t> slots;
  bool barrier = false, encoded = false;
};

struct Icb : Resource {
  Icb() : Resource("an ICB") { needs_residency = true; }

  MTLIndirectCommandType types = 0;
  size_t threadgroup_slots = 0;
  std::vector<Entry> entries;
  std::vector<NSRange> optimized;
  size_t optimizations_run = 0;
};

std::shared_ptr<Icb> use(id<MTLIndirectCommandBuffer> buffer, NSRange range, Recording& recording) {
  const auto icb = record_of<Icb>(buffer);
  const size_t size = icb->entries.size();
  require(range.length > 0 && range.length <= size && range.location <= size - range.length,
          "a range of an ICB is empty or outside it");
  for (const NSRange& whole : icb->optimized) {
    const bool apart = range.location + range.length <= whole.location ||
                       whole.location + whole.length <= range.location;
    require(apart || (range.location == whole.location && range.length == whole.length),
            "an optimized range of an ICB can be used only whole");
  }
  recording.resources.insert(icb);
  return icb;
}

}  // namespace
}  // namespace sim

@implementation MTLIndirectCommandBufferDescriptor
@synthesize commandTypes, inheritPipelineState, inheritBuffers, maxKernelBufferBindCount,
    maxKernelThreadgroupMemoryBindCount;

// Apple documents no defaults, so default to what `new_icb` refuses: the backend must set both.
- (instancetype)init {
  inheritPipelineState = inheritBuffers = YES;
  return self;
}

@end

@interface SimIndirectCommand : NSObject <MTLIndirectComputeCommand> {
 @public
  std::shared_ptr<sim::Icb> icb;
  size_t position;
}
@end

@implementation SimIndirectCommand

- (sim::Entry&)edit {
  icb->require_idle("edited");
  sim::require(icb->optimized.empty(), "an optimized ICB was edited without a reset");
  return icb->entries[position];
}

- (sim::Dispatch&)encode:(MTLIndirectCommandType)type {
  sim::require(icb->types & type, "an ICB was not made for this type of command");
  [self edit].encoded = true;
  return [self edit].dispatch;
}

- (void)setBarrier {
  sim::require(![self edit].encoded, "a barrier must be set before its command is encoded");
  [self edit].barrier = true;
}

- (void)setComputePipelineState:(id<MTLComputePipelineState>)state {
  sim::require(state.supportIndirectCommandBuffers, "a pipeline in an ICB was not built for one");
  [self edit].dispatch.pipeline = record_of<sim::Pipeline>(state);
}

- (void)setKernelBuffer:(id<MTLBuffer>)buffer offset:(NSUInteger)offset atIndex:(NSUInteger)index {
  sim::require(index < [self edit].slots.size(), "slot ", index, " is outside an ICB's");
  sim::require(offset < buffer.length, "an ICB's offset is outside its buffer");
  if (!sim::controls.lenient) offset = static_cast<uint32_t>(offset);  // as Metal 3 does
  [self edit].slots[index] = buffer.gpuAddress + offset;
}

- (void)setThreadgroupMemoryLength:(NSUInteger)length atIndex:(NSUInteger)index {
  sim::require(index < icb->threadgroup_slots, "threadgroup slot ", index, " is outside an ICB's");
  [self edit].dispatch.set_threadgroup_memory(length, index);
}

- (void)concurrentDispatchThreadgroups:(MTLSize)groups threadsPerThreadgroup:(MTLSize)group {
  [self encode:MTLIndirectCommandTypeConcurrentDispatch].set_groups(groups, group);
}

- (void)concurrentDispatchThreads:(MTLSize)threads threadsPerThreadgroup:(MTLSize)group {
  [self encode:MTLIndirectCommandTypeConcurrentDispatchThreads].set_threads(threads, group);
}

@end

@interface SimIcb : SimStored <MTLIndirectCommandBuffer>
@end

@implementation SimIcb

- (NSUInteger)size {
  return record_of<sim::Icb>(self)->entries.size();
}

- (id<MTLIndirectComputeCommand>)indirectComputeCommandAtIndex:(NSUInteger)index {
  sim::require(index < self.size, "command ", index, " is outside an ICB of ", self.size);
  SimIndirectCommand* command = [SimIndirectCommand new];
  command->icb = record_of<sim::Icb>(self);
  command->position = index;
  return [command autorelease];
}

@end

namespace sim {

id<MTLIndirectCommandBuffer> new_icb(MTLIndirectCommandBufferDescriptor* descriptor, size_t count) {
  require(count > 0 && count <= kMaxCommands, "an ICB of ", count,
          " commands is empty or too long");
  require(!descriptor.inheritBuffers && !descriptor.inheritPipelineState,
          "the stand-in's ICBs inherit nothing");
  require(descriptor.maxKernelBufferBindCount <= kSlots, "an ICB has at most 31 slots");
  const auto icb = std::make_shared<Icb>();
  icb->types = descriptor.commandTypes;
  icb->threadgroup_slots = descriptor.maxKernelThreadgroupMemoryBindCount;
  icb->entries.assign(count, {{}, std::vector<uint64_t>(descriptor.maxKernelBufferBindCount)});
  SimIcb* buffer = [SimIcb new];
  buffer->resource = icb;
  return buffer;
}

void execute_icb(id<MTLIndirectCommandBuffer> buffer, NSRange range, Recording& recording) {
  const auto icb = use(buffer, range, recording);
  Pass& pass = recording.passes.back();
  for (size_t n = 0; n < range.length && controls.broken_icbs != 1; ++n) {
    const Entry& entry = icb->entries[range.location + n];
    require(entry.encoded, "an ICB's command was executed before it was encoded");
    Command command = entry.dispatch.command(entry.slots, recording);
    command.run = [icb, due = icb->optimized.size(), run = std::move(command.run)](Random& random) {
      require(icb->optimizations_run >= due, "an ICB ran with no barrier after its optimization");
      run(random);
    };
    const bool waits = entry.barrier && controls.broken_icbs != 2;
    if (n > 0) command.in_execution = waits ? Command::Waits : Command::Concurrent;
    recording.resources.insert(entry.dispatch.pipeline);
    pass.emplace_back(std::move(command));
    ++controls.icb_commands;
  }
}

Command optimize_icb(id<MTLIndirectCommandBuffer> buffer, NSRange range, Recording& recording) {
  const auto icb = use(buffer, range, recording);
  icb->optimized.push_back(range);
  ++controls.icb_optimizes;
  return {MTLStageBlit, [icb](Random&) { ++icb->optimizations_run; }};
}

}  // namespace sim
