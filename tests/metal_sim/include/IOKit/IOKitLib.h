// The part of IOKit and CoreFoundation with which the backend counts the GPU's cores.
#pragma once

#include <stdint.h>

#ifndef MACH_PORT_NULL
#define MACH_PORT_NULL 0
#endif

typedef unsigned io_service_t;
typedef unsigned long CFTypeID;
typedef const void* CFTypeRef;
typedef const struct __CFAllocator* CFAllocatorRef;
typedef const struct __CFDictionary* CFDictionaryRef;
typedef const struct __CFNumber* CFNumberRef;
typedef const struct __CFString* CFStringRef;
enum CFNumberType : long { kCFNumberSInt32Type = 3 };

#define CFSTR(text) reinterpret_cast<CFStringRef>("" text)

extern "C" {
extern const CFAllocatorRef kCFAllocatorDefault;
CFTypeID CFGetTypeID(CFTypeRef object);
CFTypeID CFNumberGetTypeID();
unsigned char CFNumberGetValue(CFNumberRef number, CFNumberType type, void* value);
void CFRelease(CFTypeRef object);

CFDictionaryRef IOServiceMatching(const char* name);
// Releases `matching`.
io_service_t IOServiceGetMatchingService(unsigned port, CFDictionaryRef matching);
CFTypeRef IORegistryEntryCreateCFProperty(io_service_t entry, CFStringRef key,
                                          CFAllocatorRef allocator, uint32_t options);
int IOObjectRelease(io_service_t object);
}
