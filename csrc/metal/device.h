// Finds the GPU, or throws Unavailable with the reason why this Mac cannot run the backend.
#pragma once

#include "metal/objc.h"

namespace ferrule::metal {

[[noreturn]] inline void refuse_old_macos() {
  fail(Errc::Unavailable, "Metal 4 needs macOS 26, and this is ",
       NSProcessInfo.processInfo.operatingSystemVersionString.UTF8String,
       "; update macOS or use the cpu device");
}

API_AVAILABLE(macos(26.0)) inline id<MTLDevice> system_device() {
  id<MTLDevice> device = MTLCreateSystemDefaultDevice();
  if (!device) {
    fail(Errc::Unavailable,
         "macOS gives this process no GPU, as in some virtual machines; use the cpu device");
  }
  if (![device supportsFamily:MTLGPUFamilyMetal4]) {
    fail(Errc::Unavailable, device.name.UTF8String,
         " lacks Metal 4, which needs Apple silicon and no virtual machine; use the cpu device");
  }
  return device;
}

// Runs the indirect command buffer (ICB) trial of trial.h on this GPU. Returns what went wrong, or
// an empty string if ICBs work.
API_AVAILABLE(macos(26.0)) std::string icb_trial_failure(id<MTLDevice> device);

}  // namespace ferrule::metal
