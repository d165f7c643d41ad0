// The queue and its events, as Objective-C sees them.
#pragma once

#include "gpu.h"

@interface SimEvent : NSObject <MTLSharedEvent> {
 @public
  std::shared_ptr<sim::Event> event;
}
@end

@interface SimQueue : NSObject <MTL4CommandQueue> {
  std::vector<sim::Strong<SimResidencySet*>> sets;
  sim::Gpu gpu;
}
@end
