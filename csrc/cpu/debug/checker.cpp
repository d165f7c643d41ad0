#include "cpu/debug/checker.h"

#include <algorithm>

namespace ferrule::cpu::debug {
namespace {

const Launch& launch_of(const Word* block) { return *reinterpret_cast<const Launch*>(block); }

Checker& checker_of(KernelThread* thread) { return static_cast<Checker&>(*thread->checker); }

}  // namespace

Checker::Checker(const Pipeline& pipeline, const Word* arguments, KernelReport& outcome)
    : CheckerAbi{},
      pipeline_(pipeline),
      info_(*pipeline.signature.debug),
      group_size_(launch_of(arguments).group[0] * launch_of(arguments).group[1] *
                  launch_of(arguments).group[2]),
      arrays_(bind_arrays(pipeline.signature, arguments, group_size_)),
      findings_(pipeline, launch_of(arguments), arrays_) {
  access = [](KernelThread* t, uint32_t site, bool in_bounds, int64_t offset, uint64_t element) {
    return checker_of(t).on_access(*t, site, in_bounds, offset, element);
  };
  use = [](KernelThread* t, uint32_t site, uint64_t taint) {
    checker_of(t).on_use(*t, site, {taint});
  };
  fail = [](KernelThread* t, uint32_t site, uint64_t index, uint64_t limit) {
    checker_of(t).on_fail(*t, site, index, limit);
  };
  block = arguments;
  report = &outcome;
  std::ranges::copy(launch_of(block).groups, group.count);
  std::ranges::copy(launch_of(block).group, group.size);
}

template <class Describe>
void Checker::find(Describe describe) noexcept {
  if (report->has_failed()) return;
  is_undefined_ = true;
  try {
    report->finding = std::make_shared<const Error>(describe());
  } catch (const std::bad_alloc&) {
    report->finding = kNoMemory;
  }
}

void Checker::start_group(uint64_t number) {
  group_start_ = number * group_size_;
  shadow_.start_group(group_start_);
  for (int axis = 0; axis < 3; number /= group.count[axis++]) {
    group.id[axis] = number % group.count[axis];
  }
}

void Checker::start_thread(KernelThread& thread) {
  for (BoundArray& array : arrays_) {
    if (array.taints.empty()) continue;
    std::fill_n(&array.taints[thread.number * array.length], array.length, Taint::unwritten());
  }
}

void Checker::end_epoch() {
  if (fault_ && !report->has_failed()) report->fault = *fault_;
  if (unwritten_) find([&] { return findings_.unwritten(unwritten_->read, unwritten_->use_site); });
  shadow_.end_epoch();
}

void* Checker::on_access(KernelThread& thread, uint32_t site, bool in_bounds, int64_t offset,
                         uint64_t element) {
  const DebugSite& at = info_.site(site);
  const BoundArray& array = arrays_[at.array];
  if (in_bounds && array.info->space == DebugArray::Space::Local) {
    return access_local(thread, site, element);
  }
  if (array.info->space != DebugArray::Space::Global) std::fill_n(taints, at.width, Taint{});
  if (!in_bounds) {
    std::ranges::fill(zeros_, 0);
    return zeros_;
  }
  const uint64_t address = array.start + offset * array.info->itemsize;
  // A thread that has faulted works with made-up values, which could cause races of their own.
  if (array.is_tracked && !thread.faulted && !report->has_failed()) {
    try {
      track(thread, site, address, element);
    } catch (const std::bad_alloc&) {
      shadow_.clear();
      find([&] { return findings_.no_memory(shadow_.bytes()); });
    }
  }
  return reinterpret_cast<void*>(address);
}

void* Checker::access_local(const KernelThread& thread, uint32_t site, uint64_t element) {
  const DebugSite& at = info_.site(site);
  BoundArray& array = arrays_[at.array];
  const uint64_t first = thread.number * array.length + element;
  for (uint32_t j = 0; j < at.width; ++j) {
    Taint& held = array.taints[first + j];
    if (at.kind == DebugSite::Kind::Write) {
      held = taints[j];
    } else {
      taints[j] =
          held == Taint::unwritten() ? Taint::of_read(site, thread.number, element + j) : held;
    }
  }
  return reinterpret_cast<void*>(array.start + first * array.info->itemsize);
}

void Checker::track(KernelThread& thread, uint32_t site, uint64_t address, uint64_t element) {
  const DebugSite& at = info_.site(site);
  BoundArray& array = arrays_[at.array];
  for (uint32_t j = 0; j < at.width; ++j) {
    const Access access{
        .thread = group_start_ + thread.number, .element = element + j, .site = site};
    Shadow::Verdict verdict;
    for (const uint64_t end = address + array.info->itemsize; address < end;
         address += 1 << array.cells.shift) {
      verdict = shadow_.touch(array.cells, address, at.kind, access);
      if (verdict.races_with) find([&] { return findings_.race(*verdict.races_with, access); });
    }
    if (!array.cells.per_group || verdict.was_written) continue;
    taints[j] = Taint::of_read(site, thread.number, element + j);
    if (at.kind == DebugSite::Kind::Atomic) on_use(thread, site, taints[j]);
  }
  if (report->has_failed()) thread.faulted = true;
}

void Checker::on_use(KernelThread& thread, uint32_t site, Taint taint) {
  thread.faulted = true;
  if (unwritten_ || fault_) return;
  const Access read{group_start_ + taint.thread(), taint.element(), taint.site()};
  unwritten_ = {read, site};
}

void Checker::on_fail(KernelThread& thread, uint32_t site, uint64_t index, uint64_t limit) {
  thread.faulted = true;
  if (unwritten_ || fault_) return;
  fault_ = {site, pipeline_.id, index, limit, {}, axes_of(launch_of(block))};
  for (int axis = 0; axis < 3; ++axis) {
    fault_->thread[axis] = uint64_t(group.id[axis]) * group.size[axis] + thread.local_id[axis];
  }
}

}  // namespace ferrule::cpu::debug
