// Loaded kernels, and the translation of a command into the parameters of a kernel launch.
#pragma once

#include "core/base/abi.h"
#include "core/seam/batch.h"
#include "core/seam/pipeline.h"
#include "cuda/driver.h"

namespace ferrule::cuda {

// The most static __shared__ memory that a kernel may declare. A generated kernel that needs more
// puts its static arrays at the start of its dynamic shared memory: see _compile/emit/cuda.py.
inline constexpr uint32_t kMaxStaticShared = 48 << 10;

// Owns a CUmodule. The constructor and methods need the context to be current, and throw Compile.
struct Kernel final : Executable {
  Kernel(Context owner, const std::string& image, const std::string& entry);
  ~Kernel() override;

  // Throws if a native kernel's parameters differ in number or size from its signature's.
  void check_parameters(const std::string& entry, const Signature& signature) const;
  // If the kernel uses dynamic shared memory, raises its cap to `limit` bytes, static and dynamic
  // together. Throws if its static arrays alone exceed `limit`.
  void plan_shared_memory(const Signature& signature, uint32_t limit);

  // Whether the command's kernel declares __cluster_dims__.
  static bool has_clusters(const Command& command) {
    return command.pipeline && static_cast<const Kernel*>(command.pipeline->executable)->clustered;
  }

  const Context context;
  Owned<Module, &Driver::ModuleUnload> module;
  Function function;
  uint32_t static_bytes_in_dynamic = 0;  // see kMaxStaticShared
  bool clustered = false;
};

// The facts about one device that every launch needs.
struct LaunchTarget {
  Context context;
  bool programmatic;  // has programmatic dependent launch (PDL): sm_90 or later
  uint32_t multiprocessors;
  uint64_t fault_log;  // the device address of the FrFaultLog of kernels/cuda/abi.h
  Function copy_fill;
};

// The kernel that does copies and fills ("mover" in a profiler). With it, every command is a kernel
// node, which can be patched into a chain and can start early. With 0 bytes it is also the no-op
// that replaces a dispatch whose grid is empty.
std::unique_ptr<Kernel> load_copy_fill_kernel(Context context, bool programmatic);

// The substitute for cuStreamWriteValue64: publish(address, value) is an 8-byte release store at
// system scope, so a host that sees the value also sees all earlier writes.
std::unique_ptr<Kernel> load_write_value_kernel(Context context);

// The kernel, grid and arguments that run one command. `node` points into this object, so it can be
// neither copied nor moved.
struct LaunchParams {
  LaunchParams(const LaunchTarget& target, const Submission& submission, const Command& command);
  LaunchParams(const LaunchParams&) = delete;

  // Whether the command's kernel waits for its predecessors itself, and so may be launched with
  // programmatic dependent launch.
  static bool may_start_early(const LaunchTarget& target, const Command& command) {
    return target.programmatic && (!command.pipeline || command.pipeline->signature.awaits);
  }

  NodeParams node;
  // The argument values. With `node.function` they determine the rest of `node`, the grid included,
  // so Graph::patch compares only these two.
  Word words[kMaxBlockWords];
  size_t word_count;

 private:
  void set_copy_fill(const LaunchTarget& target, uint64_t to, uint64_t from, uint64_t nbytes,
                     uint64_t pattern);

  void* arguments_[kMaxSlots + 1];
  TensorMap maps_[3];  // for the leading parameters, if they have `box_rows`
};

}  // namespace ferrule::cuda
