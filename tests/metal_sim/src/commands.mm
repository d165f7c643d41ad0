#include "commands.h"

#include <sys/mman.h>

#include <cstring>

#include "indirect.h"

namespace sim {
namespace {

constexpr MTLStages kComputeStages = MTLStageDispatch | MTLStageBlit;
constexpr uint64_t kBytesPerCommand = 128;

}  // namespace
}  // namespace sim

@implementation MTL4ArgumentTableDescriptor
@synthesize maxBufferBindCount, initializeBindings;
@end

@implementation SimArgumentTable

- (void)setAddress:(MTLGPUAddress)address atIndex:(NSUInteger)index {
  sim::require(index < addresses.size(), "slot ", index, " is outside a table of ",
               addresses.size());
  sim::require(address != 0, "slot ", index, " was given address 0");
  sim::controls.repeated_calls += std::exchange(addresses[index], address) == address;
  ++sim::controls.address_binds;
}

- (void)setResource:(MTLResourceID)resourceID atBufferIndex:(NSUInteger)index {
  [self setAddress:resourceID._impl | sim::Dispatch::kResource atIndex:index];
}

@end

@implementation SimAllocator

- (uint64_t)allocatedSize {
  return static_cast<sim::Allocator&>(*resource).nbytes;
}

- (void)reset {
  auto& allocator = static_cast<sim::Allocator&>(*resource);
  allocator.require_idle("reset");
  sim::require(!allocator.recording, "a command allocator was reset while it records");
  ++allocator.resets;
  allocator.nbytes = 0;
}

@end

@interface SimEncoder : NSObject <MTL4ComputeCommandEncoder> {
 @public
  std::shared_ptr<sim::Recording> recording;  // null once it has ended
 @private
  sim::Dispatch next;
  SimArgumentTable* table;  // not retained; `table_record` says whether it is still alive
  sim::ResourceRef table_record;
  bool had_table;
  bool executed;  // an ICB has been executed since the pipeline state was set
}
@end

@implementation SimEncoder

- (sim::Recording&)open {
  sim::require(recording != nullptr, "an encoder was used after endEncoding");
  return *recording;
}

- (void)add:(const sim::Command&)command {
  [self open].passes.back().emplace_back(command);
}

- (void)addBarrier:(sim::Barrier)barrier visibility:(MTL4VisibilityOptions)visibility {
  sim::Pass& pass = [self open].passes.back();
  // A barrier without device visibility leaves caches stale on a GPU. The stand-in has no caches,
  // so it drops the barrier to make the mistake show.
  if (visibility & MTL4VisibilityOptionDevice) pass.emplace_back(barrier);
  const bool flushes_aliases = visibility & MTL4VisibilityOptionResourceAlias;
  [self open].flushes_aliases &= flushes_aliases;
  sim::controls.alias_barriers += flushes_aliases;
}

- (void)barrierAfterQueueStages:(MTLStages)after
                   beforeStages:(MTLStages)before
              visibilityOptions:(MTL4VisibilityOptions)visibility {
  [self addBarrier:{sim::Barrier::Scope::Queue, after, before} visibility:visibility];
  ++sim::controls.queue_barriers;
}

- (void)barrierAfterEncoderStages:(MTLStages)after
              beforeEncoderStages:(MTLStages)before
                visibilityOptions:(MTL4VisibilityOptions)visibility {
  sim::require(((after | before) & ~sim::kComputeStages) == 0,
               "an encoder barrier names a stage that a compute encoder lacks");
  [self addBarrier:{sim::Barrier::Scope::Encoder, after, before} visibility:visibility];
  ++sim::controls.encoder_barriers;
}

- (void)setComputePipelineState:(id<MTLComputePipelineState>)state {
  const auto pipeline = record_of<sim::Pipeline>(state);
  sim::controls.repeated_calls += std::exchange(next.pipeline, pipeline) == pipeline && !executed;
  ++sim::controls.pipeline_sets;
  executed = false;
  [self open].resources.insert(next.pipeline);
}

- (void)setArgumentTable:(id<MTL4ArgumentTable>)argumentTable {
  sim::controls.repeated_calls += table == argumentTable;
  ++sim::controls.table_sets;
  table = static_cast<SimArgumentTable*>(argumentTable);
  table_record = table ? table->resource : nullptr;
  had_table = true;
  if (table) [self open].resources.insert(table_record);
}

- (void)setThreadgroupMemoryLength:(NSUInteger)length atIndex:(NSUInteger)index {
  const auto before = next.threadgroup_bytes;
  next.set_threadgroup_memory(length, index);
  sim::controls.repeated_calls += next.threadgroup_bytes == before;
}

- (void)dispatch {
  sim::require(!table || !table_record->released, "a dispatch has a released argument table");
  sim::require(!executed, "a dispatch relies on the pipeline that an ICB left behind");
  const auto none = std::vector<uint64_t>();
  [self add:next.command(table ? table->addresses : none, [self open])];
  ++sim::controls.dispatches;
}

- (void)dispatchThreads:(MTLSize)threads threadsPerThreadgroup:(MTLSize)group {
  next.set_threads(threads, group);
  [self dispatch];
}

- (void)dispatchThreadgroups:(MTLSize)groups threadsPerThreadgroup:(MTLSize)group {
  next.set_groups(groups, group);
  [self dispatch];
}

- (void)executeCommandsInBuffer:(id<MTLIndirectCommandBuffer>)buffer withRange:(NSRange)range {
  sim::require(next.pipeline != nullptr, "an ICB runs nothing on an encoder that has no pipeline");
  sim::require(!had_table || sim::controls.lenient,
               "an encoder's argument table overrides the buffers of an ICB");
  sim::execute_icb(buffer, range, [self open]);
  executed = true;
}

- (void)optimizeIndirectCommandBuffer:(id<MTLIndirectCommandBuffer>)buffer
                            withRange:(NSRange)range {
  [self add:sim::optimize_icb(buffer, range, [self open])];
}

- (std::byte*)blitRange:(NSRange)range of:(id<MTLBuffer>)buffer {
  const auto storage = record_of<sim::Storage>(buffer);
  sim::require(range.length < uint64_t{1} << 32, "a blit of 4 GiB has been seen to do nothing");
  sim::require(range.length > 0 && range.length <= storage->length &&
                   range.location <= storage->length - range.length,
               "a blit of ", range.length, " bytes at ", range.location,
               " is empty or outside a buffer of ", storage->length);
  sim::require(sim::controls.lenient || (range.location | range.length) % 4 == 0, "a blit of ",
               range.length, " bytes at ", range.location, " is not in multiples of 4");
  [self open].resources.insert(storage);
  // Blits use the host's mapping, and drop the pages of the GPU's. A page that is in both mappings
  // counts twice in the process's RSS, where a Mac would count it once. The host's mapping never
  // traps, but the commit checks that the buffer is resident.
  if (!storage->borrowed && range.length >= 1 << 20) {
    madvise(storage->gpu, storage->length, MADV_DONTNEED);  // the bytes stay in the shared file
  }
  return storage->host + range.location;
}

- (void)copyFromBuffer:(id<MTLBuffer>)source
          sourceOffset:(NSUInteger)sourceOffset
              toBuffer:(id<MTLBuffer>)destination
     destinationOffset:(NSUInteger)destinationOffset
                  size:(NSUInteger)size {
  const std::byte* from = [self blitRange:NSMakeRange(sourceOffset, size) of:source];
  std::byte* to = [self blitRange:NSMakeRange(destinationOffset, size) of:destination];
  sim::require(from + size <= to || to + size <= from, "the ranges of a copy overlap");
  const auto run = [=](sim::Random&) { std::memcpy(to, from, size); };
  [self add:{MTLStageBlit, run}];
  ++sim::controls.blits;
}

- (void)fillBuffer:(id<MTLBuffer>)buffer range:(NSRange)range value:(uint8_t)value {
  std::byte* to = [self blitRange:range of:buffer];
  const auto run = [=](sim::Random&) { std::memset(to, value, range.length); };
  [self add:{MTLStageBlit, run}];
  ++sim::controls.blits;
}

- (void)endEncoding {
  [self open].encoding = false;
  recording.reset();
}

- (void)dealloc {
  sim::require(!recording, "an encoder was released before endEncoding");
  [super dealloc];
}

@end

@implementation SimCommandBuffer

- (void)beginCommandBufferWithAllocator:(id<MTL4CommandAllocator>)commandAllocator {
  sim::require(!open, "a command buffer was begun twice");
  sim::require(commandAllocator, "the command allocator is nil");
  allocator = std::static_pointer_cast<sim::Allocator>(
      static_cast<SimAllocator*>(commandAllocator)->resource);
  sim::require(!allocator->recording, "a command allocator serves two open command buffers");
  allocator->recording = open = true;
  resets_at_begin = allocator->resets;
  recording = std::make_shared<sim::Recording>();
  recording->resources.insert(allocator);
}

- (id<MTL4ComputeCommandEncoder>)computeCommandEncoder {
  sim::require(open && !recording->encoding,
               "a new encoder needs an open command buffer with no other encoder");
  if (sim::refused()) return nil;
  recording->encoding = true;
  recording->passes.emplace_back();
  SimEncoder* encoder = [SimEncoder new];
  encoder->recording = recording;
  return [encoder autorelease];
}

- (void)endCommandBuffer {
  sim::require(open && !recording->encoding,
               "a command buffer was ended before its encoder, or without being begun");
  allocator->recording = open = false;
  for (const sim::Pass& pass : recording->passes) {
    allocator->nbytes += pass.size() * sim::kBytesPerCommand;
  }
}

- (std::shared_ptr<sim::Recording>)takeRecording {
  sim::require(recording && !open, "a command buffer was committed twice, or before it was ended");
  sim::require(allocator->resets == resets_at_begin,
               "a command allocator was reset before its work was committed");
  return std::move(recording);
}

- (void)dealloc {
  sim::require(!open, "a command buffer was released before it was ended");
  [super dealloc];
}

@end
