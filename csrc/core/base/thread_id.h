// How an error names a kernel's thread.
#pragma once

#include "core/base/error.h"

namespace ferrule {

// "thread 5" in a grid of one axis, and otherwise "thread (5, 0)" or "thread (5, 0, 2)".
inline std::string describe_thread(const uint64_t (&id)[3], uint64_t axes) {
  if (axes <= 1) return concat("thread ", id[0]);
  return concat("thread (", id[0], ", ", id[1], axes > 2 ? concat(", ", id[2]) : "", ")");
}

}  // namespace ferrule
