#include "metal/metal4/argument_table.h"

#include <utility>

#include "core/seam/tensor.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

ArgumentTable::ArgumentTable(id<MTLDevice> device) {
  MTL4ArgumentTableDescriptor* descriptor = [MTL4ArgumentTableDescriptor new];
  descriptor.maxBufferBindCount = kMaxSlots;
  descriptor.initializeBindings = YES;
  NSError* error = nil;
  table_ = [device newArgumentTableWithDescriptor:descriptor error:&error];
  require(table_, Errc::OutOfMemory, "an argument table", error);
}

void ArgumentTable::bind(size_t slot, const Location& location) {
  // A tensor's id is complemented, so that it cannot equal a GPU address.
  const uint64_t entry = location.tensor ? ~location.tensor->resource_id : location.address;
  if (std::exchange(slots_[slot], entry) == entry) return;
  if (location.tensor) {
    [table_ setResource:MTLResourceID{location.tensor->resource_id} atBufferIndex:slot];
  } else {
    [table_ setAddress:location.address atIndex:slot];
  }
}

API_AVAILABLE_END
}  // namespace ferrule::metal
