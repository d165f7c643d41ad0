// Metal may order the command buffers of one queue, and does track hazards on buffers that ask for
// it. The stand-in does neither: only a memory barrier or a fence orders two dispatches.
#include "classic.h"

#include <Block.h>

namespace sim {
namespace {

struct Fence : Resource {
  Fence() : Resource("a fence") {}

  std::atomic<bool> has_update = false;  // in committed work
};

// Counts the command buffers that a queue has handed out and that have not completed.
struct Quota {
  void take() {
    std::unique_lock lock(mutex);
    require(freed.wait_for(lock, std::chrono::seconds(60), [&] { return left > 0; }),
            "a queue has had no free command buffer for a minute");
    --left;
  }
  void give_back() {
    const std::lock_guard lock(mutex);
    ++left;
    freed.notify_one();
  }

  std::mutex mutex;
  std::condition_variable freed;
  size_t left = 0;
};

// For each buffer given to useResource: the first dispatch that may read it, and that may write it.
using Usages = std::unordered_map<const Storage*, std::array<size_t, 2>>;

constexpr size_t kNever = SIZE_MAX, kMostInlineBytes = 4096;

}  // namespace
}  // namespace sim

@interface SimFence : SimResource <MTLFence>
@end

@implementation SimFence
@end

@interface SimClassicEncoder : NSObject <MTLComputeCommandEncoder> {
 @public
  std::shared_ptr<sim::Recording> recording;  // null once it has ended
  std::shared_ptr<sim::Usages> usages;
 @private
  sim::Dispatch next;
  std::vector<uint64_t> slots;
  std::unordered_set<const sim::Resource*> updated;
}
@end

@implementation SimClassicEncoder

- (sim::Recording&)open {
  sim::require(recording != nullptr, "an encoder was used after endEncoding");
  return *recording;
}

- (std::shared_ptr<sim::Storage>)use:(id)buffer {
  const auto storage = record_of<sim::Storage>(buffer);
  [self open].resources.insert(storage);
  return storage;
}

- (void)setSlot:(NSUInteger)index to:(uint64_t)entry {
  sim::require(index < sim::kSlots, "slot ", index, " is outside an encoder's ", sim::kSlots);
  slots.resize(sim::kSlots);
  sim::controls.repeated_calls += std::exchange(slots[index], entry) == entry;
  ++sim::controls.address_binds;
}

- (void)setBytes:(const void*)bytes length:(NSUInteger)length atIndex:(NSUInteger)index {
  sim::require(length > 0 && length <= sim::kMostInlineBytes, "setBytes was given ", length,
               " bytes, and takes 1 to ", sim::kMostInlineBytes);
  const auto* first = static_cast<const std::byte*>(bytes);
  const auto& copy = [self open].inline_bytes.emplace_back(first, first + length);
  [self setSlot:index to:reinterpret_cast<uint64_t>(&copy) | sim::Dispatch::kInline];
}

- (void)setBuffer:(id<MTLBuffer>)buffer offset:(NSUInteger)offset atIndex:(NSUInteger)index {
  const auto storage = [self use:buffer];
  sim::require(offset < storage->length, "an offset of ", offset, " is outside its buffer");
  [self setSlot:index to:storage->address + offset];
}

- (void)useResource:(id<MTLResource>)resource usage:(MTLResourceUsage)usage {
  const auto found = usages->insert({[self use:resource].get(), {sim::kNever, sim::kNever}});
  auto& [reads, writes] = found.first->second;
  const auto before = found.first->second;
  if (usage & MTLResourceUsageRead) reads = std::min(reads, recording->dispatches);
  if (usage & MTLResourceUsageWrite) writes = std::min(writes, recording->dispatches);
  sim::controls.repeated_calls += found.first->second == before;
}

- (void)setComputePipelineState:(id<MTLComputePipelineState>)state {
  const auto pipeline = record_of<sim::Pipeline>(state);
  sim::controls.repeated_calls += std::exchange(next.pipeline, pipeline) == pipeline;
  ++sim::controls.pipeline_sets;
  [self open].resources.insert(pipeline);
}

- (void)setThreadgroupMemoryLength:(NSUInteger)length atIndex:(NSUInteger)index {
  const auto before = next.threadgroup_bytes;
  next.set_threadgroup_memory(length, index);
  sim::controls.repeated_calls += next.threadgroup_bytes == before;
}

- (void)dispatch {
  const sim::Command command = next.command(slots, [self open]);
  recording->passes.back().emplace_back(command);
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

- (void)memoryBarrierWithScope:(MTLBarrierScope)scope {
  ++sim::controls.encoder_barriers;
  if (!(scope & MTLBarrierScopeBuffers)) return;
  [self open].passes.back().emplace_back(
      sim::Barrier{sim::Barrier::Scope::Encoder, MTLStageDispatch, MTLStageDispatch});
}

- (void)updateFence:(id<MTLFence>)fence {
  const auto record = record_of<sim::Fence>(fence);
  updated.insert(record.get());
  [self open].resources.insert(record);
  recording->passes.back().emplace_back(
      sim::Barrier{sim::Barrier::Scope::UpdateFence, MTLStageDispatch, 0, record.get()});
}

- (void)waitForFence:(id<MTLFence>)fence {
  const auto record = record_of<sim::Fence>(fence);
  sim::require(!updated.contains(record.get()), "an encoder waits for a fence that it has updated");
  [self open].resources.insert(record);
  recording->passes.back().emplace_back(
      sim::Barrier{sim::Barrier::Scope::WaitFence, 0, MTLStageDispatch, record.get()});
  ++sim::controls.fence_waits;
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

@interface SimClassicCommandBuffer : NSObject <MTLCommandBuffer> {
 @public
  std::weak_ptr<sim::Gpu> gpu;
  std::shared_ptr<sim::Quota> quota;
  std::shared_ptr<sim::Recording> recording;  // null once it is committed
 @private
  std::vector<sim::Strong<id>> handlers;
  sim::Outcome outcome;
}
@end

@implementation SimClassicCommandBuffer

- (NSError*)error {
  return outcome.error();
}

- (CFTimeInterval)GPUStartTime {
  return outcome.began;
}

- (CFTimeInterval)GPUEndTime {
  return outcome.ended;
}

- (id<MTLComputeCommandEncoder>)computeCommandEncoderWithDispatchType:(MTLDispatchType)type {
  sim::require(type == MTLDispatchTypeConcurrent, "the stand-in has no serial encoder");
  sim::require(recording && recording->passes.empty(),
               "the stand-in's classic command buffers have one encoder, before their commit");
  if (sim::refused()) return nil;
  recording->encoding = true;
  recording->passes.emplace_back();
  SimClassicEncoder* encoder = [SimClassicEncoder new];
  encoder->recording = recording;
  encoder->usages = std::make_shared<sim::Usages>();
  recording->may_reach = [usages = encoder->usages](const sim::Storage& storage, size_t dispatch,
                                                    bool writes) {
    const auto found = usages->find(&storage);
    return found != usages->end() && found->second[writes] <= dispatch;
  };
  return [encoder autorelease];
}

- (void)addCompletedHandler:(MTLCommandBufferHandler)handler {
  sim::require(recording != nullptr, "a handler was added to a committed command buffer");
  id copy = static_cast<id>(_Block_copy(handler));
  handlers.emplace_back(copy);
  _Block_release(copy);
}

- (void)commit {
  sim::require(recording && !recording->encoding,
               "a command buffer was committed twice, or before its encoder was ended");
  sim::require(!gpu.expired(), "a command buffer was committed to a released queue");
  for (const auto& resource : recording->resources) {
    sim::require(!resource->released, resource->kind,
                 " was released before its work was committed");
  }
  for (const sim::Pass& pass : recording->passes) {
    for (const auto& item : pass) {
      const auto* barrier = std::get_if<sim::Barrier>(&item);
      if (!barrier || !barrier->fence) continue;
      auto& has_update = static_cast<sim::Fence*>(barrier->fence)->has_update;
      if (barrier->scope == sim::Barrier::Scope::UpdateFence) has_update = true;
      sim::require(has_update, "a command buffer waits for a fence that no earlier work updates");
    }
  }
  sim::Commit commit;
  commit.recordings = {std::exchange(recording, nullptr)};
  commit.report = [kept = sim::Strong(self)](const sim::Outcome& result) {
    [kept.get() complete:result];
  };
  gpu.lock()->enqueue(std::move(commit));
}

- (void)complete:(const sim::Outcome&)result {
  outcome = result;
  quota->give_back();
  for (const auto& handler : handlers) static_cast<MTLCommandBufferHandler>(handler.get())(self);
}

- (void)dealloc {
  if (recording) quota->give_back();
  [super dealloc];
}

@end

@interface SimClassicQueue : NSObject <MTLCommandQueue> {
 @public
  std::shared_ptr<sim::Gpu> gpu;
  std::shared_ptr<sim::Quota> quota;
}
@end

@implementation SimClassicQueue

- (id<MTLCommandBuffer>)commandBufferWithUnretainedReferences {
  if (sim::refused()) return nil;
  quota->take();
  SimClassicCommandBuffer* buffer = [SimClassicCommandBuffer new];
  buffer->gpu = gpu;
  buffer->quota = quota;
  buffer->recording = std::make_shared<sim::Recording>();
  buffer->recording->is_classic = true;
  return [buffer autorelease];
}

@end

id<MTLCommandQueue> sim::new_classic_queue(size_t most_command_buffers) {
  SimClassicQueue* queue = [SimClassicQueue new];
  queue->gpu = std::make_shared<Gpu>();
  queue->quota = std::make_shared<Quota>();
  queue->quota->left = most_command_buffers;
  return queue;
}

id<MTLFence> sim::new_fence() {
  SimFence* fence = [SimFence new];
  fence->resource = std::make_shared<Fence>();
  return fence;
}
