// When each command ran on the device.
#pragma once

#include <mutex>

#include "core/batch.h"

namespace ferrule {

// Thread-safe.
class Profile {
 public:
  struct Sample {
    const Pipeline* pipeline;
    Command::Kind kind;
    uint32_t submission, level;
    Interval interval;
  };

  void add(const Batch& batch, std::span<const Interval> timings) {
    std::lock_guard lock(mutex_);
    for (uint32_t index : batch.order) {
      const Command& command = batch.commands[index];
      samples_.push_back(
          {command.pipeline, command.kind, submissions_, command.level, timings[index]});
    }
    ++submissions_;
  }

  std::vector<Sample> samples() const {
    std::lock_guard lock(mutex_);
    return samples_;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<Sample> samples_;
  uint32_t submissions_ = 0;
};

}  // namespace ferrule
