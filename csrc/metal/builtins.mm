#include "metal/builtins.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

constexpr const char* kBuiltinSource = R"msl(
#include <metal_stdlib>

struct Args { ulong source, destination, nbytes, pattern; };
struct Fault { uint site, pipeline; ulong index, limit, thread_id[3], axes; };

template <class T>
static void copy_units(device const uchar* from, device uchar* to, uint nbytes) {
  device const T* source = reinterpret_cast<device const T*>(from);
  device T* destination = reinterpret_cast<device T*>(to);
  for (uint n = 0; n < nbytes / sizeof(T); ++n) destination[n] = source[n];
}

kernel void copy_bytes(constant Args& args [[buffer(30)]], uint first [[thread_position_in_grid]],
                       uint stride [[threads_per_grid]]) {
  device const uchar* source = reinterpret_cast<device const uchar*>(args.source);
  device uchar* destination = reinterpret_cast<device uchar*>(args.destination);
  const ulong both = args.source | args.destination;
  for (ulong at = ulong(first) * 16; at < args.nbytes; at += ulong(stride) * 16) {
    const uint nbytes = args.nbytes - at < 16 ? uint(args.nbytes - at) : 16;
    if (nbytes == 16 && both % 16 == 0) {
      copy_units<uint4>(source + at, destination + at, 16);
    } else if (nbytes == 16 && both % 4 == 0) {
      copy_units<uint>(source + at, destination + at, 16);
    } else {
      copy_units<uchar>(source + at, destination + at, nbytes);
    }
  }
}

kernel void fill_words(constant Args& args [[buffer(30)]], uint first [[thread_position_in_grid]],
                       uint stride [[threads_per_grid]]) {
  const ulong begin = args.destination % 8, end = begin + args.nbytes;
  device uchar* bytes = reinterpret_cast<device uchar*>(args.destination - begin);
  for (ulong at = ulong(first) * 8; at < end; at += ulong(stride) * 8) {
    if (at >= begin && at + 8 <= end) {
      *reinterpret_cast<device ulong*>(bytes + at) = args.pattern;
      continue;
    }
    for (ulong i = at; i < at + 8; ++i) {
      if (i >= begin && i < end) bytes[i] = uchar(args.pattern >> (i - at) * 8);
    }
  }
}

kernel void idle() {}

kernel void move_fault(constant Args& args [[buffer(30)]]) {
  device Fault& from = *reinterpret_cast<device Fault*>(args.source);
  device Fault& to = *reinterpret_cast<device Fault*>(args.destination);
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
