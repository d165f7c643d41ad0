// Runs a submission level by level: small levels on this thread, and the rest across the team.
#pragma once

#include "core/seam/batch.h"
#include "cpu/thread_pool.h"

namespace ferrule::cpu {

class Runner final : ThreadPool::Work {
 public:
  explicit Runner(ThreadPool& pool) : pool_(pool) {}

  void run(const Submission& submission, Fault& fault);

 private:
  // A command, in units that any thread can run: workgroups, or blocks of bytes.
  struct Task {
    const Command* command;
    const Word* block;
    uint64_t units;
    double cost;         // in operations of one kernel thread
    uint64_t start = 0;  // of its units among the level's
  };

  static Task plan(const Submission& submission, const Command& command);
  void run_level(const Submission& submission, std::span<const uint32_t> level);
  void run_tasks();
  void run(uint64_t first, uint64_t end) const override;
  void run_part(const Task& task, uint64_t first, uint64_t end) const;

  ThreadPool& pool_;
  Fault* fault_ = nullptr;
  std::vector<Task> tasks_;
};

}  // namespace ferrule::cpu
