#include "metal/cores.h"

#include <IOKit/IOKitLib.h>

namespace ferrule::metal {

uint32_t gpu_cores() {
  constexpr uint32_t kFewestCores = 7;
  const io_service_t gpu =
      IOServiceGetMatchingService(MACH_PORT_NULL, IOServiceMatching("AGXAccelerator"));
  if (!gpu) return kFewestCores;
  const CFTypeRef count =
      IORegistryEntryCreateCFProperty(gpu, CFSTR("gpu-core-count"), kCFAllocatorDefault, 0);
  IOObjectRelease(gpu);
  if (!count) return kFewestCores;
  int32_t cores = 0;
  if (CFGetTypeID(count) == CFNumberGetTypeID()) {
    CFNumberGetValue(static_cast<CFNumberRef>(count), kCFNumberSInt32Type, &cores);
  }
  CFRelease(count);
  return cores > 0 ? static_cast<uint32_t>(cores) : kFewestCores;
}

}  // namespace ferrule::metal
