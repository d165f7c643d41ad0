// Objective-C helpers for the Metal backend: autorelease pools, strings and errors.
//
// Every use of Metal lies between API_AVAILABLE_BEGIN and API_AVAILABLE_END, so that the same
// binary also loads on an older macOS. The backend must define no Objective-C class: the stand-in
// in tests/metal_sim could not load it.
#pragma once

#import <Metal/Metal.h>

#include <exception>
#include <string>

#include "core/base/error.h"

#if !__has_feature(objc_arc)
#error "the Metal backend needs -fobjc-arc"
#endif

namespace ferrule::metal {

// Runs `body` in an autorelease pool, since Python's threads have none. @autoreleasepool does not
// drain when a C++ exception passes through it, so the exception is caught inside and rethrown
// outside.
template <class Body>
auto with_autorelease_pool(Body&& body) {
  std::exception_ptr error;
  @autoreleasepool {
    try {
      return body();
    } catch (...) {
      error = std::current_exception();
    }
  }
  std::rethrow_exception(error);
}

// Nil if `text` is not UTF-8.
inline NSString* to_ns(const std::string& text) {
  return [NSString stringWithUTF8String:text.c_str()];
}

inline std::string describe(NSError* error) {
  return error ? error.localizedDescription.UTF8String : "Metal gave no reason";
}

// Returns `object`, or throws `code` if it is nil, which is how Metal's factories fail.
template <class Object>
Object require(Object object, Errc code, const char* what, NSError* error = nil) {
  if (!object) fail(code, "Metal could not create ", what, ": ", describe(error));
  return object;
}

inline std::string macos_version() {
  return NSProcessInfo.processInfo.operatingSystemVersionString.UTF8String;
}

constexpr uint64_t round_up(uint64_t value, uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

}  // namespace ferrule::metal
