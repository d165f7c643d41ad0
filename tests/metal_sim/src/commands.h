// What command buffers and encoders record. A command is a stage and a closure, so a new kind of
// command needs no change to the queue.
#pragma once

#include <functional>
#include <list>
#include <unordered_set>
#include <variant>
#include <vector>

#include "compiler.h"
#include "threads.h"

namespace sim {

struct Command {
  MTLStages stage;
  std::function<void(Random&)> run;  // reads its memory when called; may throw PageFault
  // Its place in one executeCommandsInBuffer call. `First` starts a call, or is not from an
  // indirect command buffer (ICB). `Waits` had setBarrier: it, alone, waits for the call's earlier
  // commands.
  enum { First, Concurrent, Waits } in_execution = First;
};

struct Barrier {
  enum class Scope { Encoder, Queue, UpdateFence, WaitFence } scope;
  MTLStages after, before;
  Resource* fence = nullptr;
};

// One encoder's commands and barriers, in order.
using Pass = std::vector<std::variant<Command, Barrier>>;

// The contents of a command buffer from one begin to its end.
struct Recording {
  std::vector<Pass> passes;
  std::unordered_set<ResourceRef> resources;
  bool encoding = false;
  bool is_classic = false;
  bool flushes_aliases = true;  // every barrier has MTL4VisibilityOptionResourceAlias
  size_t dispatches = 0;
  std::list<std::vector<std::byte>> inline_bytes;  // from setBytes
  // Whether the dispatch with this number may reach a buffer through an address, and write there.
  std::function<bool(const Storage&, size_t dispatch, bool writes)> may_reach;

  // Filled in as the commands run.
  std::unordered_set<ResourceRef> reached;
  long products = 0;
};

// Everything that a dispatch captures, in an encoder or in an ICB.
struct Dispatch {
  // A slot's entry is a GPU address, a resource id with the first bit set, or a pointer to one of
  // Recording::inline_bytes with the second.
  static constexpr uint64_t kResource = uint64_t{1} << 63, kInline = uint64_t{1} << 62;

  void set_threadgroup_memory(NSUInteger length, NSUInteger index);
  void set_groups(MTLSize groups, MTLSize group);
  void set_threads(MTLSize threads, MTLSize group);
  // Validates the dispatch, and adds the resources that it uses to `recording`.
  Command command(const std::vector<uint64_t>& slots, Recording& recording) const;

  std::shared_ptr<Pipeline> pipeline;
  std::array<uint32_t, kSlots> threadgroup_bytes{};
  Grid grid{};
  Extent counts{};  // the grid as it was given: in threadgroups or in threads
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
// Hands the recording to the queue. A second commit without a new begin is a violation.
- (std::shared_ptr<sim::Recording>)takeRecording;
@end
