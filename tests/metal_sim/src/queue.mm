#include "queue.h"

#include <Block.h>

#include <algorithm>

@interface SimFeedback : NSObject <MTL4CommitFeedback> {
 @public
  sim::Outcome outcome;
}
@end

@implementation SimFeedback

- (NSError*)error {
  return outcome.error();
}

- (CFTimeInterval)GPUStartTime {
  return outcome.began;
}

- (CFTimeInterval)GPUEndTime {
  return outcome.ended;
}

@end

@interface SimCommitOptions : MTL4CommitOptions {
 @public
  std::vector<sim::Strong<id>> handlers;
  bool used;
}
@end

@implementation SimCommitOptions
@end

@implementation MTL4CommitOptions

// The class in Metal.h has no C++ members, so every instance is really a SimCommitOptions.
+ (instancetype)new {
  return [[SimCommitOptions alloc] init];
}

- (void)addFeedbackHandler:(MTL4CommitFeedbackHandler)handler {
  id copy = static_cast<id>(_Block_copy(handler));
  static_cast<SimCommitOptions*>(self)->handlers.emplace_back(copy);
  _Block_release(copy);
}

@end

@implementation SimEvent

- (instancetype)init {
  event = std::make_shared<sim::Event>();
  return self;
}

- (uint64_t)signaledValue {
  return event->value;
}

- (void)setSignaledValue:(uint64_t)value {
  event->signal(value);
}

- (BOOL)waitUntilSignaledValue:(uint64_t)value timeoutMS:(uint64_t)milliseconds {
  return event->wait(value, std::chrono::milliseconds(std::min<uint64_t>(milliseconds, 1e12)));
}

@end

@implementation SimQueue

- (void)addResidencySet:(id<MTLResidencySet>)set {
  sim::require(sets.size() < 32, "a queue takes at most 32 residency sets");
  sets.emplace_back(static_cast<SimResidencySet*>(set));
}

- (bool)holds:(const sim::Resource*)resource {
  return std::ranges::any_of(sets, [&](const auto& set) { return [set.get() holds:resource]; });
}

- (void)requireUsable:(const sim::Resource*)resource {
  sim::require(!resource->released, resource->kind, " was released before its work was committed");
  sim::require(!resource->needs_residency || [self holds:resource], resource->kind,
               " that committed work uses is not resident");
}

- (void)commit:(const id<MTL4CommandBuffer>[])buffers
         count:(NSUInteger)count
       options:(MTL4CommitOptions*)commitOptions {
  auto* options = static_cast<SimCommitOptions*>(commitOptions);
  sim::require(options && !std::exchange(options->used, true), "commit options are nil or reused");

  sim::Commit commit;
  for (NSUInteger n = 0; n < count; ++n) {
    commit.recordings.push_back([static_cast<SimCommandBuffer*>(buffers[n]) takeRecording]);
    for (const auto& resource : commit.recordings.back()->resources) {
      [self requireUsable:resource.get()];
    }
    commit.recordings.back()->may_reach = [self](const sim::Storage& storage, size_t, bool) {
      return [self holds:&storage];
    };
  }
  commit.report = [handlers = std::move(options->handlers)](const sim::Outcome& outcome) {
    SimFeedback* feedback = [[SimFeedback new] autorelease];
    feedback->outcome = outcome;
    for (const auto& handler : handlers) {
      static_cast<MTL4CommitFeedbackHandler>(handler.get())(feedback);
    }
  };
  sim::controls.cold_commits +=
      std::ranges::any_of(sets, [](const auto& set) { return [set.get() isCold]; });
  gpu.enqueue(std::move(commit));
}

- (void)signalEvent:(id<MTLEvent>)event value:(uint64_t)value {
  gpu.enqueue(sim::Signal{static_cast<SimEvent*>(event)->event, value});
}

- (void)waitForEvent:(id<MTLEvent>)event value:(uint64_t)value {
  gpu.enqueue(sim::Wait{{static_cast<SimEvent*>(event)->event, value}});
}

@end
