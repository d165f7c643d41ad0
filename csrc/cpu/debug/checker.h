// Watches the threads of one dispatch, and keeps the first thing that goes wrong.
#pragma once

#include <optional>

#include "cpu/debug/findings.h"

namespace ferrule::cpu::debug {

class Checker : public CheckerAbi {
 public:
  // Once `report` has a failure, nothing more is looked for. Throws std::bad_alloc.
  Checker(const Pipeline& pipeline, const Word* block, KernelReport& report);

  // The scheduler calls these as its threads progress. `number` counts workgroups with x fastest.
  void start_group(uint64_t number);
  void start_thread(KernelThread& thread);
  void end_epoch();  // every thread of the workgroup has reached a barrier, or has ended

  // Whether the dispatch has done something whose result is undefined. Its threads then go on, so
  // that later commands get plausible data, but they must not be left to loop for ever.
  bool is_undefined() const { return is_undefined_; }

 private:
  struct UnwrittenUse {
    Access read;
    uint32_t use_site;
  };

  // The three functions of CheckerAbi.
  void* on_access(KernelThread& thread, uint32_t site, bool in_bounds, int64_t offset,
                  uint64_t element);
  void on_use(KernelThread& thread, uint32_t site, Taint taint);
  void on_fail(KernelThread& thread, uint32_t site, uint64_t index, uint64_t limit);

  void* access_local(const KernelThread& thread, uint32_t site, uint64_t element);
  void track(KernelThread& thread, uint32_t site, uint64_t address, uint64_t element);
  // Makes `describe()` the report's finding, unless the report has a failure.
  template <class Describe>
  void find(Describe describe) noexcept;

  const Pipeline& pipeline_;
  const DebugInfo& info_;
  const uint32_t group_size_;
  std::vector<BoundArray> arrays_;
  Findings findings_;
  Shadow shadow_;
  uint64_t group_start_ = 0;  // the running workgroup's first Access::thread
  // At most one of these is set, and it is reported when the epoch ends. A race that is found by
  // then is reported instead: a missing barrier often shows first as a read of an element that its
  // writer has not reached yet.
  std::optional<UnwrittenUse> unwritten_;
  std::optional<Fault> fault_;
  bool is_undefined_ = false;
  Word zeros_[kMaxWidth];
};

}  // namespace ferrule::cpu::debug
