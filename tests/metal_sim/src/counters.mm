#include "counters.h"

#include <cstring>

@implementation MTL4CounterHeapDescriptor
@synthesize type, count;
@end

@implementation SimFence
@end

@interface SimCounterHeap : SimResource <MTL4CounterHeap>
@end

@implementation SimCounterHeap
@end

namespace sim {
namespace {

std::atomic<int> heaps = 0;

struct CounterHeap : Resource {
  explicit CounterHeap(size_t count) : Resource("a counter heap"), entries(count) { ++heaps; }
  void release() override {
    Resource::release();
    --heaps;
  }

  std::vector<uint64_t> entries;
};

uint64_t* use(id<MTL4CounterHeap> heap, NSRange range, Recording& recording) {
  const auto record = record_of<CounterHeap>(heap);
  require(range.location + range.length <= record->entries.size(), "a counter is outside its heap");
  recording.resources.insert(record);
  return record->entries.data() + range.location;
}

}  // namespace

id<MTL4CounterHeap> new_counter_heap(MTL4CounterHeapDescriptor* descriptor, NSError** error) {
  require(descriptor.type == MTL4CounterHeapTypeTimestamp, "a counter heap has no type");
  if (descriptor.count > 4096 || heaps >= 32) return refuse(error, 0, "too many counters");
  SimCounterHeap* heap = [SimCounterHeap new];
  heap->resource = std::make_shared<CounterHeap>(descriptor.count);
  return heap;
}

Command write_timestamp(id<MTL4CounterHeap> heap, size_t index, bool follows_work,
                        Recording& recording) {
  return {MTLStageDispatch, [entry = use(heap, {index, 1}, recording), follows_work](Random&) {
            const auto now = std::chrono::steady_clock::now().time_since_epoch();
            *entry = follows_work ? std::chrono::duration_cast<Ticks>(now).count() : 0;
          }};
}

Command resolve_timestamps(id<MTL4CounterHeap> heap, NSRange range, MTL4BufferRange destination,
                           Recording& recording) {
  const size_t nbytes = range.length * sizeof(MTL4TimestampHeapEntry);
  const std::shared_ptr<Storage> storage = Storage::at(destination.bufferAddress);
  require(storage && destination.length >= nbytes &&
              destination.bufferAddress - storage->address + destination.length <= storage->length,
          "counters are resolved outside a buffer");
  recording.resources.insert(storage);
  std::byte* to = storage->gpu + (destination.bufferAddress - storage->address);
  const uint64_t* from = use(heap, range, recording);
  return {MTLStageBlit, [=](Random&) { std::memcpy(to, from, nbytes); }};
}

}  // namespace sim
