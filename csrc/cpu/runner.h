// Runs a submission level by level: small levels on this thread, and the rest on the thread pool.
// A debug device's dispatches also run on this thread, one at a time.
#pragma once

#include "core/seam/batch.h"
#include "cpu/report.h"
#include "cpu/thread_pool.h"

namespace ferrule::cpu {

// Used by one thread at a time. The pool's workers call just `run(first, end)`.
class Runner final : ThreadPool::Work {
 public:
  explicit Runner(ThreadPool& pool) : pool_(pool) {}

  // Returns when the submission has ended. Kernels write to `report`.
  void run(const Submission& submission, KernelReport& report);

 private:
  // A command, divided into units that any thread can run: workgroups of a dispatch, or blocks of
  // bytes of a copy or fill.
  struct Task {
    const Command* command;
    const Word* block;
    uint64_t units;
    double cost;         // a rough count of operations, or of bytes
    uint64_t start = 0;  // the index of its first unit, counting through all of `tasks_`
  };

  static Task plan(const Submission& submission, const Command& command);
  void run_level(const Submission& submission, std::span<const uint32_t> level);
  // Runs all of `tasks_`, which are independent of one another, and clears the list.
  void run_tasks();
  // Runs units [first, end), counted through all of `tasks_`.
  void run(uint64_t first, uint64_t end) const override;
  // Runs units [first, end) of one task.
  void run_part(const Task& task, uint64_t first, uint64_t end) const;

  ThreadPool& pool_;
  KernelReport* report_ = nullptr;
  std::vector<Task> tasks_;
};

}  // namespace ferrule::cpu
