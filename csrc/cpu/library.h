// A kernel's shared library, loaded from memory or from a file.
#pragma once

#include <string_view>

#include "core/seam/pipeline.h"
#include "cpu/report.h"

namespace ferrule::cpu {

// Owns a dlopen handle. The constructor throws Compile if the image does not load, and OutOfMemory
// if it cannot be written to a temporary file.
struct Library final : Executable {
  // Runs workgroups [first_group, end_group): FR_ENTRY in kernels/cpu/abi.h.
  using Entry = void (*)(const Word* block, uint64_t first_group, uint64_t end_group,
                         KernelReport*);

  // `image` is the library's bytes, or the absolute path of a file that nobody will rewrite.
  Library(std::string_view image, const std::string& entry_name);
  ~Library() override;

  // A kernel that was compiled for a debug device has a debug::ThreadEntry instead.
  template <class Function = Entry>
  Function entry() const {
    return reinterpret_cast<Function>(symbol);
  }

  void* handle;
  void* symbol;
};

}  // namespace ferrule::cpu
