// The part of Foundation that the backend uses. It is also used to cross-compile for macOS.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __APPLE__

#import <objc/NSObject.h>
#include <os/availability.h>

#else

#include <objc/objc.h>

#include "metal_sim.h"

#define API_AVAILABLE(...)
#define API_AVAILABLE_BEGIN(...)
#define API_AVAILABLE_END
// On Linux, clang treats every __builtin_available as true, so ask the stand-in instead.
#define __builtin_available(...) metal_sim_available(#__VA_ARGS__)

typedef long NSInteger;
typedef unsigned long NSUInteger;

@protocol NSObject
- (instancetype)retain;
- (oneway void)release;
- (instancetype)autorelease;
@end

__attribute__((objc_root_class))
@interface NSObject<NSObject> {
  Class isa;
  long references_;
}
+ (instancetype)alloc;
+ (instancetype)new;
- (instancetype)init;
- (void)dealloc;
@end

#endif

typedef double CFTimeInterval;

typedef struct _NSRange {
  NSUInteger location, length;
} NSRange;

inline NSRange NSMakeRange(NSUInteger location, NSUInteger length) { return {location, length}; }

@interface NSString : NSObject {
  char* text_;
}
+ (instancetype)stringWithUTF8String:(const char*)text;
@property(readonly) const char* UTF8String;
@end

@interface NSError : NSObject {
  NSInteger code;
  NSString* localizedDescription;
}
@property(nonatomic, readonly) NSInteger code;
@property(nonatomic, readonly) NSString* localizedDescription;
@end

@interface NSURL : NSObject {
  NSString* path;
}
+ (NSURL*)fileURLWithPath:(NSString*)path;
@property(nonatomic, readonly) NSString* path;
@end

@interface NSProcessInfo : NSObject
@property(class, readonly) NSProcessInfo* processInfo;
@property(readonly) NSString* operatingSystemVersionString;
@end
