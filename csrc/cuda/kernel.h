// Loaded kernels, and a command as the call of one.
#pragma once

#include "core/base/abi.h"
#include "core/seam/batch.h"
#include "core/seam/pipeline.h"
#include "cuda/driver.h"

namespace ferrule::cuda {

// The most that every GPU lets a kernel declare as __shared__. A generated kernel with more keeps
// its static arrays at the start of its dynamic shared memory: see _compile/emit/cuda.py.
inline constexpr uint32_t kMaxStaticShared = 48 << 10;

struct Kernel final : Executable {
  Kernel(Context owner, const std::string& image, const std::string& entry);
  ~Kernel() override;

  // Refuses a native kernel whose parameters are not those of its signature.
  void check_parameters(const std::string& entry, const Signature& signature) const;
  // Lets its launches use up to `limit` bytes in all. Refuses static arrays that take more.
  void plan_shared_memory(const Signature& signature, uint32_t limit);

  const Context context;
  Owned<Module, &Driver::ModuleUnload> module;
  Function function;
  uint32_t static_bytes_in_dynamic = 0;
};

// What every call on one device needs.
struct LaunchTarget {
  Context context;
  bool programmatic;  // sm_90 or later
  uint32_t multiprocessors;
  uint64_t fault_log;
  Function copy_fill;
};

// Copies and fills are a kernel too, so that every command is one kind of graph node and may start
// early. With no bytes to move, it stands in for a dispatch whose grid turned out empty.
std::unique_ptr<Kernel> load_copy_fill_kernel(Context context, bool programmatic);

// publish(address, value) stores 8 bytes at once, after making all earlier writes visible to the
// host.
std::unique_ptr<Kernel> load_write_value_kernel(Context context);

// One kernel launch. It points into itself, so it stays where it is made.
struct LaunchParams {
  LaunchParams(const LaunchTarget& target, const Submission& submission, const Command& command);
  LaunchParams(const LaunchParams&) = delete;

  static bool may_start_early(const LaunchTarget& target, const Command& command) {
    return target.programmatic && (!command.pipeline || command.pipeline->signature.awaits);
  }

  NodeParams node;
  // Together with the function, these determine all of `params`.
  Word words[kMaxBlockWords];
  size_t word_count;

 private:
  void set_copy_fill(const LaunchTarget& target, uint64_t to, uint64_t from, uint64_t nbytes,
                     uint64_t pattern);

  void* arguments_[kMaxSlots];
};

}  // namespace ferrule::cuda
