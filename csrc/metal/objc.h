// The meeting of C++ and Objective-C: pools, strings and errors.
//
// Everything that touches Metal 4 stands between API_AVAILABLE_BEGIN and API_AVAILABLE_END, so that
// one binary also loads on an older macOS. These files define no Objective-C class.
#pragma once

#import <Metal/Metal.h>

#include <exception>
#include <string>

#include "core/base/error.h"

#if !__has_feature(objc_arc)
#error "the Metal backend needs -fobjc-arc"
#endif

namespace ferrule::metal {

// Runs `body` in an autorelease pool, which a caller's thread may not have. An exception that
// leaves @autoreleasepool skips the drain, so it is carried out by hand.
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

// Metal's factories return nil when they fail.
template <class Object>
Object require(Object object, Errc code, const char* what, NSError* error = nil) {
  if (!object) fail(code, "Metal could not create ", what, ": ", describe(error));
  return object;
}

// Copies and fills run in the blit stage, and a barrier orders only the stages that it names.
API_AVAILABLE(macos(26.0)) inline constexpr MTLStages kStages = MTLStageDispatch | MTLStageBlit;

constexpr uint64_t round_up(uint64_t value, uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

}  // namespace ferrule::metal
