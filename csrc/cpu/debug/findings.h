// Words what the checker found in a dispatch as the error that the kernel's author reads.
#pragma once

#include <span>

#include "core/base/error.h"
#include "cpu/debug/arrays.h"

namespace ferrule::cpu::debug {

// Made beforehand, for when not even an error can be allocated. It is never destroyed, since our
// threads may outlive the program's statics.
inline const Failure& kNoMemory = *new Failure(std::make_shared<const Error>(
    Errc::OutOfMemory,
    "the host ran out of memory for a debug device's checks; free other tensors, or use a smaller "
    "workgroup"));

// As Fault::axes.
inline uint64_t axes_of(const Launch& launch) {
  return launch.threads[2] > 1 ? 3 : launch.threads[1] > 1 ? 2 : 1;
}

class Findings {
 public:
  // The arguments must outlive this object.
  Findings(const Pipeline& pipeline, const Launch& launch, std::span<const BoundArray> arrays)
      : pipeline_(pipeline), info_(*pipeline.signature.debug), launch_(launch), arrays_(arrays) {}

  Error race(const Access& first, const Access& second) const;
  // `read` found a variable or an element unwritten, and the value reached `use_site`.
  Error unwritten(const Access& read, uint32_t use_site) const;
  // Shadow memory could not grow past this size.
  Error no_memory(uint64_t nbytes) const;

 private:
  uint64_t group_of(const Access& access) const;
  std::string thread_name(const Access& access) const;
  std::string element_name(const Access& access) const;
  std::string action(const Access& access) const;
  std::string fix_for_race(const Access& first, const Access& second) const;

  const Pipeline& pipeline_;
  const DebugInfo& info_;
  const Launch& launch_;
  std::span<const BoundArray> arrays_;
};

}  // namespace ferrule::cpu::debug
