// Recording. A command is a stage and a closure, so a new kind needs no change to the queue.
#pragma once

#include <functional>
#include <unordered_set>
#include <variant>
#include <vector>

#include "compiler.h"
#include "threads.h"

namespace sim {

struct Command {
  MTLStages stage;
  std::function<void(Random&)> run;  // reads memory only now; may throw PageFault
  // A barrier in an ICB: this command alone waits, for those before it in the same execution.
  enum { First, Concurrent, Waits } in_execution = First;
};

struct Barrier {
  enum class Scope { Encoder, Queue, UpdateFence, WaitFence } scope;
  MTLStages after, before;
  const Resource* fence = nullptr;
};

// What one encoder was given, in order.
using Pass = std::vector<std::variant<Command, Barrier>>;

// The contents of a command buffer from one begin to its end.
struct Recording {
  std::vector<Pass> passes;
  std::unordered_set<ResourceRef> resources;
  bool encoding = false;
};

// Everything that a dispatch captures, in an encoder or in an ICB.
struct Dispatch {
  // A table's entry is an address, or a resource id with this bit added.
  static constexpr uint64_t kResource = uint64_t{1} << 63;

  void set_threadgroup_memory(NSUInteger length, NSUInteger index);
  void set_groups(MTLSize groups, MTLSize group);
  void set_threads(MTLSize threads, MTLSize group);
  // Checks it, and adds what it uses to `recording`.
  Command command(const std::vector<uint64_t>& slots, Recording& recording) const;

  std::shared_ptr<Pipeline> pipeline;
  std::array<uint32_t, kSlots> threadgroup_bytes{};
  Grid grid{};
  Extent counts{};  // of groups or of threads, as given
};

struct Allocator : Resource {
  Allocator() : Resource("a command allocator") {}

  bool recording = false;
  uint64_t resets = 0;
  uint64_t nbytes = 0;
};

}  // namespace sim

@interface SimArgumentTable : SimResource <MTL4ArgumentTable> {
 @public
  std::vector<uint64_t> addresses;
}
@end

@interface SimAllocator : SimResource <MTL4CommandAllocator>
@end

@interface SimCommandBuffer : NSObject <MTL4CommandBuffer> {
  std::shared_ptr<sim::Recording> recording;
  std::shared_ptr<sim::Allocator> allocator;
  uint64_t resets_at_begin;
  bool open;
}
// Hands what was recorded to the queue. It cannot be committed again.
- (std::shared_ptr<const sim::Recording>)takeRecording;
@end
