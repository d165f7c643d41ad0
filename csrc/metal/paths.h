// The entry points of the two paths, which only system.mm calls. Call each in an autorelease pool.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "core/seam/backend.h"
#include "metal/objc.h"

namespace ferrule::metal {

API_AVAILABLE(macos(14.0)) std::unique_ptr<Backend> open_classic(id<MTLDevice> device);

// A build with an SDK older than 26 defines none of these.
API_AVAILABLE_BEGIN(macos(26.0))
bool has_metal4(id<MTLDevice> device);
// The backend builds indirect command buffers while `trusts_icbs` is set.
std::unique_ptr<Backend> open_metal4(id<MTLDevice> device, const std::atomic<bool>& trusts_icbs);
std::string probe_metal4(id<MTLDevice> device, const std::string& question, double seconds);
API_AVAILABLE_END

}  // namespace ferrule::metal
