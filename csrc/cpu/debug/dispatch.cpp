#include "cpu/debug/dispatch.h"

#include <algorithm>

#include "cpu/debug/checker.h"
#include "cpu/debug/simd.h"
#include "cpu/library.h"

namespace ferrule::cpu::debug {
namespace {

// The threads of one workgroup after another. A thread runs until it ends or pauses: at a barrier,
// at a SIMD operation, or to yield in a long loop.
//
// Validation has proved that threads reach each barrier and SIMD operation together. A thread that
// has faulted breaks that promise, by leaving its loops. So nothing here relies on the promise, and
// the fault spreads to the threads that it meets, which then leave their loops too.
class Workgroup {
 public:
  Workgroup(const Pipeline& pipeline, const Launch& launch, Checker& checker)
      : entry_(static_cast<const Library*>(pipeline.executable)->entry<ThreadEntry>()),
        info_(*pipeline.signature.debug),
        launch_(launch),
        checker_(checker),
        threads_(launch.group[0] * launch.group[1] * launch.group[2]),
        states_(threads_.size()),
        saved_(threads_.size() * info_.saved_words) {
    const uint32_t* const size = launch.group;
    for (uint32_t n = 0; KernelThread& thread : threads_) {
      thread.checker = &checker;
      thread.saved = saved_.data() + size_t(n) * info_.saved_words;
      thread.local_id[0] = n % size[0];
      thread.local_id[1] = n / size[0] % size[1];
      thread.local_id[2] = n / size[0] / size[1];
      thread.number = n++;
    }
  }

  void run(uint64_t number) {
    checker_.start_group(number);
    for (KernelThread& thread : threads_) {
      thread.trips = thread.faulted = 0;
      states_[thread.number] = is_in_grid(thread) ? State::Ready : State::Ended;
      checker_.start_thread(thread);
    }
    for (;;) {
      bool any_yielded = false;
      for (size_t first = 0; first < threads_.size(); first += kSimdWidth) {
        any_yielded |= advance(first, std::min(first + kSimdWidth, threads_.size()));
      }
      if (any_yielded) continue;
      checker_.end_epoch();
      if (!release(0, threads_.size(), State::AtBarrier)) return;
    }
  }

 private:
  enum class State : uint8_t { Ready, AtSimdOperation, AtBarrier, Ended };

  bool is_in_grid(const KernelThread& thread) const {
    for (int axis = 0; axis < 3; ++axis) {
      const uint64_t start = uint64_t(checker_.group.id[axis]) * launch_.group[axis];
      if (start + thread.local_id[axis] >= launch_.threads[axis]) return false;
    }
    return true;
  }

  State take_turn(KernelThread& thread) {
    thread.faulted |= checker_.is_undefined();
    entry_(&thread);
    if (!thread.paused_at) return State::Ended;
    const DebugSite::Kind kind = info_.site(thread.paused_at).kind;
    if (kind == DebugSite::Kind::Yield) return State::Ready;
    return kind == DebugSite::Kind::Barrier ? State::AtBarrier : State::AtSimdOperation;
  }

  // Runs the SIMD group of threads [first, end) up to a barrier. Returns true if it stopped sooner,
  // because a thread yielded.
  bool advance(size_t first, size_t end) {
    for (;;) {
      bool yielded = false;
      uint32_t operation = 0;
      for (size_t n = first; n < end; ++n) {
        if (states_[n] == State::Ready) states_[n] = take_turn(threads_[n]);
        yielded |= states_[n] == State::Ready;
        if (states_[n] == State::AtSimdOperation) operation = threads_[n].paused_at;
      }
      if (yielded || !operation) return yielded;
      exchange(info_.site(operation), std::span(threads_).subspan(first).first<kSimdWidth>());
      release(first, end, State::AtSimdOperation);
    }
  }

  // Readies those of threads [first, end) that are in this state. Returns whether there were any.
  bool release(size_t first, size_t end, State waiting) {
    bool any_released = false, any_faulted = false;
    for (size_t n = first; n < end; ++n) any_faulted |= threads_[n].faulted;
    for (size_t n = first; n < end; ++n) {
      if (states_[n] != waiting) continue;
      states_[n] = State::Ready;
      threads_[n].faulted = any_faulted;
      any_released = true;
    }
    return any_released;
  }

  const ThreadEntry entry_;
  const DebugInfo& info_;
  const Launch& launch_;
  Checker& checker_;
  std::vector<KernelThread> threads_;
  std::vector<State> states_;
  std::vector<Word> saved_;
};

}  // namespace

void run_dispatch(const Pipeline& pipeline, const Word* block, KernelReport& report) {
  const Launch& launch = *reinterpret_cast<const Launch*>(block);
  const uint64_t groups = uint64_t(launch.groups[0]) * launch.groups[1] * launch.groups[2];
  try {
    Checker checker(pipeline, block, report);
    Workgroup workgroup(pipeline, launch, checker);
    for (uint64_t number = 0; number < groups; ++number) workgroup.run(number);
  } catch (const std::bad_alloc&) {
    if (!report.has_failed()) report.finding = kNoMemory;
  }
}

}  // namespace ferrule::cpu::debug
