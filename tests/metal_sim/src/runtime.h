// Manual reference counting. The stand-in defines Objective-C classes, which ARC code cannot do
// with GCC's runtime.
#pragma once

#import <Metal/Metal.h>

#include <string>
#include <utility>

#include "controls.h"

extern "C" {
id objc_retain(id object);
void objc_release(id object);
void* objc_autoreleasePoolPush();
void objc_autoreleasePoolPop(void* mark);
}

namespace sim {

// Owns one reference to an object or a heap block.
template <class T>
class Strong {
 public:
  Strong() = default;
  explicit Strong(T object) : object_(static_cast<T>(objc_retain(object))) {}
  Strong(const Strong& other) : Strong(other.object_) {}
  Strong& operator=(Strong other) {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Strong() { objc_release(object_); }

  T get() const { return object_; }

 private:
  T object_ = nil;
};

// Aborts if this thread has no autorelease pool. Any Metal call may autorelease an object.
void require_pool();

// Both return autoreleased objects.
NSString* to_ns(const std::string& text);
NSError* make_error(NSInteger code, const std::string& description);

// Reports an error as Metal's factories do.
inline std::nullptr_t refuse(NSError** error, NSInteger code, const std::string& description) {
  if (error) *error = make_error(code, description);
  return nullptr;
}

// Whether a factory should return nil, as the setting refuse_object asks.
inline bool refused(NSError** error = nullptr) {
  if (!countdown_expires(controls.refuse_object)) return false;
  refuse(error, 0, "injected refusal");
  return true;
}

}  // namespace sim
