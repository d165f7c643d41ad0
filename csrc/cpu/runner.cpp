#include "cpu/runner.h"

#include <chrono>
#include <cstring>

#include "cpu/debug/dispatch.h"
#include "cpu/library.h"

namespace ferrule::cpu {
namespace {

using Kind = Command::Kind;

constexpr uint64_t kBlockBytes = 16 << 10;
// About two microseconds of work. Below this, handing work to the pool costs more than it saves.
constexpr double kMinParallelCost = 1 << 16;
constexpr double kMinChunkCost = kMinParallelCost / 4;
constexpr size_t kMaxTasks = 4096;

template <class Args>
const Args& as(const Word* block) {
  return *reinterpret_cast<const Args*>(block);
}

template <class Unit>
void fill_with(uint64_t address, uint64_t nbytes, uint64_t pattern) {
  std::fill_n(reinterpret_cast<Unit*>(address), nbytes / sizeof(Unit), Unit(pattern));
}

uint64_t now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

inline Runner::Task Runner::plan(const Submission& submission, const Command& command) {
  const Word* block = submission.block(command);
  if (command.kind == Kind::Dispatch) {
    const Launch& launch = as<Launch>(block);
    const uint64_t groups = uint64_t(launch.groups[0]) * launch.groups[1] * launch.groups[2];
    const uint32_t threads = launch.group[0] * launch.group[1] * launch.group[2];
    return {&command, block, groups,
            double(int64_t(groups)) * threads * command.pipeline->signature.cost};
  }
  const uint64_t nbytes =
      command.kind == Kind::Copy ? as<CopyArgs>(block).nbytes : as<FillArgs>(block).nbytes;
  return {&command, block, (nbytes + kBlockBytes - 1) / kBlockBytes, double(nbytes)};
}

inline void Runner::run_part(const Task& task, uint64_t first, uint64_t end) const {
  if (task.command->kind == Kind::Dispatch) {
    const auto& library = *static_cast<const Library*>(task.command->pipeline->executable);
    return library.entry()(task.block, first, end, report_);
  }
  const uint64_t from = first * kBlockBytes, to = end * kBlockBytes;
  if (task.command->kind == Kind::Copy) {
    const auto [source, destination, nbytes] = as<CopyArgs>(task.block);
    std::memcpy(reinterpret_cast<void*>(destination + from),
                reinterpret_cast<const void*>(source + from), std::min(to, nbytes) - from);
    return;
  }
  const auto [destination, nbytes, pattern, width] = as<FillArgs>(task.block);
  const auto fill = width == 1   ? fill_with<uint8_t>
                    : width == 2 ? fill_with<uint16_t>
                    : width == 4 ? fill_with<uint32_t>
                                 : fill_with<uint64_t>;
  fill(destination + from, std::min(to, nbytes) - from, pattern);
}

void Runner::run(uint64_t first, uint64_t end) const {
  auto task = std::prev(std::ranges::upper_bound(tasks_, first, {}, &Task::start));
  for (; first < end; ++task) {
    const uint64_t stop = std::min(end, task->start + task->units);
    run_part(*task, first - task->start, stop - task->start);
    first = stop;
  }
}

void Runner::run_tasks() {
  if (tasks_.empty()) return;
  uint64_t units = 0;
  double cost = 0;
  for (Task& task : tasks_) {
    task.start = units;
    units += task.units;
    cost += task.cost;
  }
  if (cost < kMinParallelCost || units == 1 || pool_.size() == 1) {
    run(0, units);
  } else {
    pool_.run(*this, units, 1 + uint64_t(kMinChunkCost / cost * double(units)));
  }
  tasks_.clear();
}

inline void Runner::run_level(const Submission& submission, std::span<const uint32_t> level) {
  for (uint32_t index : level) {
    const Command& command = submission.batch->commands[index];
    if (command.kind == Kind::Indirect) {
      run_tasks();
      run(submission.batch->indirect[command.first_word], *report_);
      continue;
    }
    const Task task = plan(submission, command);
    if (task.units == 0) continue;
    if (command.pipeline && command.pipeline->signature.debug) [[unlikely]] {
      debug::run_dispatch(*command.pipeline, task.block, *report_);
      continue;
    }
    if (level.size() == 1 && task.cost < kMinParallelCost) return run_part(task, 0, task.units);
    tasks_.push_back(task);
    if (tasks_.size() == kMaxTasks) run_tasks();
  }
  run_tasks();
}

void Runner::run(const Submission& submission, KernelReport& report) {
  report_ = &report;
  const Batch& batch = *submission.batch;
  const std::span<const uint32_t> order = batch.order;
  if (submission.timings) {
    for (const uint32_t& index : order) {
      submission.timings[index].begin = now();
      run_level(submission, {&index, 1});
      submission.timings[index].end = now();
    }
    return;
  }
  for (size_t first = 0, end = 0; first < order.size(); first = end) {
    const uint32_t level = batch.commands[order[first]].level;
    end = first + 1;
    while (end < order.size() && batch.commands[order[end]].level == level) ++end;
    run_level(submission, order.subspan(first, end - first));
  }
}

}  // namespace ferrule::cpu
