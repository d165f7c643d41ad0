// The slots through which Metal 4 gives a kernel its arguments.
#pragma once

#include <array>

#include "metal/arguments.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Owns an MTL4ArgumentTable, and remembers its slots so as to skip redundant binds. Metal snapshots
// the slots at each dispatch, so one table can be rewritten for the next dispatch. Not thread-safe.
// The constructor throws OutOfMemory.
class ArgumentTable {
 public:
  explicit ArgumentTable(id<MTLDevice> device);

  void bind(size_t slot, const Location& location);
  id<MTL4ArgumentTable> native() const { return table_; }

 private:
  id<MTL4ArgumentTable> table_;
  std::array<uint64_t, kMaxSlots> slots_{};
};

API_AVAILABLE_END
}  // namespace ferrule::metal
