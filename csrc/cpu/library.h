// A kernel's shared library, loaded from memory.
#pragma once

#include <string_view>

#include "core/seam/pipeline.h"

namespace ferrule::cpu {

struct Library final : Executable {
  // kernels/cpu/abi.h
  using Entry = void (*)(const Word* block, uint64_t first_group, uint64_t end_group, Fault*);

  Library(std::string_view image, const std::string& entry_name);
  ~Library() override;

  void* handle;
  Entry entry;
};

}  // namespace ferrule::cpu
