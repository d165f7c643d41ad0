// The I/O Registry's entry for the GPU. What the caller must release counts as a live object.
#include <IOKit/IOKitLib.h>

#include <string_view>

#include "controls.h"

struct __CFDictionary {
  std::string name;
};

struct __CFNumber {
  int32_t value;
};

const CFAllocatorRef kCFAllocatorDefault = nullptr;

CFTypeID CFNumberGetTypeID() { return 1; }

CFTypeID CFGetTypeID(CFTypeRef object) {
  sim::require(object, "CFGetTypeID was given null");
  return CFNumberGetTypeID();
}

unsigned char CFNumberGetValue(CFNumberRef number, CFNumberType, void* value) {
  *static_cast<int32_t*>(value) = number->value;
  return true;
}

void CFRelease(CFTypeRef object) {
  sim::require(object, "CFRelease was given null");
  delete static_cast<CFNumberRef>(object);
  --sim::controls.live_objects;
}

CFDictionaryRef IOServiceMatching(const char* name) { return new __CFDictionary{name}; }

io_service_t IOServiceGetMatchingService(unsigned, CFDictionaryRef matching) {
  const bool found = matching->name == "AGXAccelerator" && sim::controls.gpu_cores;
  delete matching;
  sim::controls.live_objects += found;
  return found;
}

CFTypeRef IORegistryEntryCreateCFProperty(io_service_t entry, CFStringRef key, CFAllocatorRef,
                                          uint32_t) {
  if (!entry || std::string_view(reinterpret_cast<const char*>(key)) != "gpu-core-count") {
    return nullptr;
  }
  ++sim::controls.live_objects;
  return new __CFNumber{static_cast<int32_t>(sim::controls.gpu_cores)};
}

int IOObjectRelease(io_service_t object) {
  sim::controls.live_objects -= object != 0;
  return 0;
}
