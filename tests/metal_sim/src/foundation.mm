#include <iconv.h>

#include <cstring>

#include "runtime.h"

namespace {

bool is_utf8(std::string text) {
  std::string wide(4 * text.size(), '\0');
  char *in = text.data(), *out = wide.data();
  size_t in_left = text.size(), out_left = wide.size();
  const iconv_t converter = iconv_open("WCHAR_T", "UTF-8");
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  return in_left == 0;
}

}  // namespace

@implementation NSString

+ (instancetype)stringWithUTF8String:(const char*)text {
  if (!is_utf8(text)) return nil;
  NSString* string = [self new];
  string->text_ = strdup(text);
  return [string autorelease];
}

- (const char*)UTF8String {
  return text_;
}

- (void)dealloc {
  free(text_);
  [super dealloc];
}

@end

@implementation NSError
@synthesize code, localizedDescription;

+ (instancetype)errorWithCode:(NSInteger)number description:(NSString*)description {
  NSError* error = [self new];
  error->code = number;
  error->localizedDescription = [description retain];
  return [error autorelease];
}

- (void)dealloc {
  [localizedDescription release];
  [super dealloc];
}

@end

@implementation NSURL
@synthesize path;

+ (NSURL*)fileURLWithPath:(NSString*)file {
  NSURL* url = [self new];
  url->path = [file retain];
  return [url autorelease];
}

- (void)dealloc {
  [path release];
  [super dealloc];
}

@end

@implementation NSProcessInfo

+ (NSProcessInfo*)processInfo {
  return [[self new] autorelease];
}

- (NSString*)operatingSystemVersionString {
  return sim::to_ns(
      sim::text("Version ", sim::controls.macos / 100, ".", sim::controls.macos % 100));
}

@end

NSString* sim::to_ns(const std::string& text) {
  return [NSString stringWithUTF8String:text.c_str()];
}

NSError* sim::make_error(NSInteger code, const std::string& description) {
  return [NSError errorWithCode:code description:to_ns(description)];
}
