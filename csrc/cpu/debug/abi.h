// What a kernel that was compiled for a debug device sees. kernels/cpu/debug.h is its side.
#pragma once

#include "cpu/report.h"

namespace ferrule::cpu::debug {

// Travels with a value through copies and arithmetic. It is 0 if the value comes only from written
// data. Otherwise it names one read of something unwritten from which the value comes.
struct Taint {
  static constexpr uint32_t kElementBits = 22;  // no shared or local array is longer

  uint64_t bits = 0;

  // Held by a variable, or an element of a local array, that nothing has written. No value has it.
  static Taint unwritten() { return {UINT64_MAX}; }
  static Taint of_read(uint32_t site, uint32_t thread, uint64_t element) {
    return {uint64_t(site) << 32 | thread << kElementBits | element};
  }

  uint32_t site() const { return bits >> 32; }
  uint32_t thread() const { return uint32_t(bits) >> kElementBits; }  // a KernelThread::number
  uint32_t element() const { return bits % (1 << kElementBits); }
  explicit operator bool() const { return bits != 0; }
  bool operator==(const Taint&) const = default;
};

struct KernelThread;

// The checker as a kernel calls it. None of the functions throws.
struct CheckerAbi {
  static constexpr size_t kMaxWidth = 16;

  // Notes the access at a DebugSite, and returns the address of its first element. That element is
  // `offset` elements from the array's start, and is number `element` of the array in C order. If
  // the access is not `in_bounds`, the result is the address of zeros that the thread may change.
  void* (*access)(KernelThread*, uint32_t site, bool in_bounds, int64_t offset, uint64_t element);
  // A value with this taint, which is not 0, has reached a DebugSite of the kind Use.
  void (*use)(KernelThread*, uint32_t site, uint64_t taint);
  // A check has failed. The arguments are those of a Fault.
  void (*fail)(KernelThread*, uint32_t site, uint64_t index, uint64_t limit);
  const Word* block;
  KernelReport* report;
  struct {
    uint32_t id[3], count[3], size[3];
  } group;  // the one that is running
  // A taint for each element. `access` fills them in for a read of a shared or local array, and
  // takes them for a write to a local array.
  Taint taints[kMaxWidth];
};

struct KernelThread {
  CheckerAbi* checker;
  void* saved;  // DebugInfo::saved_words words, which only the kernel reads
  uint32_t local_id[3];
  uint32_t number;     // in the workgroup, with x fastest
  uint32_t paused_at;  // a DebugSite; 0 before the thread starts, and after it ends
  uint32_t trips;      // counts the iterations of the loops that yield
  uint32_t faulted;    // if not 0, the thread leaves its `while` loops
  // The thread sets these three before it pauses at a SIMD operation, and then finds the result in
  // the last two.
  uint32_t source_lane;
  Word operand;
  Taint operand_taint;
};

// Runs the thread until it pauses or ends.
using ThreadEntry = void (*)(KernelThread*);

}  // namespace ferrule::cpu::debug
