// What a debug device knows about a kernel, to check its threads and to word what it finds.
// python/ferrule/_compile/emit/debug/tables.py has the same records.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/base/dtype.h"

namespace ferrule {

struct DebugArray {
  enum class Space : uint8_t { Global, Shared, Local };

  std::string name;
  Space space = Space::Global;
  uint32_t itemsize = 0;
  bool is_written = false;  // by some statement of the kernel
  uint32_t slot = 0;        // of a global array
  uint32_t word = 0;        // of a dynamic shared array: where the argument block has its bytes
  std::vector<uint64_t> extents;  // of a static shared or a local array; otherwise empty
};

// A place where a thread calls the checker, or pauses.
struct DebugSite {
  enum class Kind : uint8_t {
    Read,
    Write,
    Atomic,
    Variable,  // a read of a variable that may be unwritten
    Use,       // a value that may be tainted decides something
    Barrier,
    Yield,  // in a loop that may be waiting for another thread
    SimdSum,
    SimdMax,
    SimdMin,
    SimdShuffle,
  };

  Kind kind = Kind::Use;
  std::string location;      // file, line and source text
  uint32_t array = 0;        // of an access: a position in DebugInfo::arrays
  uint32_t width = 1;        // of an access: how many consecutive elements it covers
  DType dtype = DType::F32;  // of a SIMD operation
  std::string variable;      // its name, which may be empty
};

struct DebugInfo {
  std::vector<DebugArray> arrays;
  std::vector<DebugSite> sites;  // generated code numbers them from 1
  uint32_t saved_words = 0;      // room for the values that one thread keeps while it is paused

  const DebugSite& site(uint32_t number) const { return sites[number - 1]; }
};

}  // namespace ferrule
