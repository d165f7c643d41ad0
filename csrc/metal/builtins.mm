#include "metal/builtins.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

constexpr const char* kBuiltinSource = R"msl(
#include <metal_stdlib>

struct ByteRange { ulong begin, end, pattern; };
struct Fault { uint site, pipeline; ulong index, limit, thread_id[3], axes; };

kernel void copy_bytes(device const uchar* source [[buffer(0)]],
                       device uchar* destination [[buffer(1)]],
                       constant ByteRange& range [[buffer(30)]],
                       uint first [[thread_position_in_grid]],
                       uint stride [[threads_per_grid]]) {
  for (ulong i = range.begin + first; i < range.end; i += stride) destination[i] = source[i];
}

kernel void fill_words(device uchar* bytes [[buffer(0)]],
                       constant ByteRange& range [[buffer(30)]],
                       uint first [[thread_position_in_grid]],
                       uint stride [[threads_per_grid]]) {
  for (ulong at = ulong(first) * 8; at < range.end; at += ulong(stride) * 8) {
    if (at >= range.begin && at + 8 <= range.end) {
      *reinterpret_cast<device ulong*>(bytes + at) = range.pattern;
      continue;
    }
    for (ulong i = at; i < at + 8; ++i) {
      if (i >= range.begin && i < range.end) bytes[i] = uchar(range.pattern >> (i - at) * 8);
    }
  }
}

kernel void idle() {}

kernel void move_fault(device Fault& from [[buffer(0)]], device Fault& to [[buffer(1)]]) {
  if (from.site != 0 && to.site == 0) {
    to.site = from.site;
    to.pipeline = from.pipeline;
    to.index = from.index;
    to.limit = from.limit;
    for (int axis = 0; axis < 3; ++axis) to.thread_id[axis] = from.thread_id[axis];
    to.axes = from.axes;
  }
  from.site = 0;
  from.axes = 0;
}
)msl";

Builtins::Builtins(const Compiler& compiler) {
  id<MTLLibrary> library = compiler.library(kBuiltinSource);
  copy = compiler.pipeline(library, "copy_bytes");
  fill = compiler.pipeline(library, "fill_words");
  idle = compiler.pipeline(library, "idle");
  move_fault = compiler.pipeline(library, "move_fault");
}

API_AVAILABLE_END
}  // namespace ferrule::metal
