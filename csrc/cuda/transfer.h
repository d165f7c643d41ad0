// Copies between the host and rows of device memory: Backend::transfer.
#pragma once

#include "cuda/driver.h"

namespace ferrule::cuda {

// `count` runs of `nbytes` each in device memory, which start `pitch` bytes apart.
struct Rows {
  uint64_t address;
  size_t nbytes, count, pitch;
};

// On the host the rows are packed, and a null `host` stands for zeros. It returns once the copy has
// ended. The context must be current.
void transfer(const Rows& rows, std::byte* host, bool to_device, Stream stream);

}  // namespace ferrule::cuda
