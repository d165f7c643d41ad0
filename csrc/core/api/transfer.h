// Copies between the host and a view, at once. Ordering them with queued work is the caller's job.
#pragma once

#include "core/base/waiter.h"
#include "core/record/view.h"
#include "core/seam/backend.h"

namespace ferrule {

// A null `from` stands for zeros.
void copy_or_clear(std::byte* to, const std::byte* from, size_t nbytes, Waiter& waiter);

// `host` has the view's elements, contiguous in C order. The view's gaps are left untouched. For a
// contiguous view, a null `host` stands for zeros.
void transfer(Backend& backend, const View& view, std::byte* host, bool to_device, Waiter& waiter);

}  // namespace ferrule
