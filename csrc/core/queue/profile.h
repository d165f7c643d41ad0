// When each command ran on the device.
#pragma once

#include <mutex>
#include <unordered_set>

#include "core/seam/batch.h"

namespace ferrule {

// Thread-safe. It may outlive its device.
class Profile {
 public:
  struct Sample {
    const char* name;  // lives as long as the profile
    uint32_t submission, level;
    Interval interval;
    Annotation annotation;
  };

  void add(const Batch& batch, std::span<const Interval> timings) {
    std::lock_guard lock(mutex_);
    for (uint32_t index : batch.order) {
      const Command& command = batch.commands[index];
      const char* name = names_.insert(command.name()).first->c_str();
      samples_.push_back(
          {name, submissions_, command.level, timings[index], batch.annotation_of(index)});
    }
    ++submissions_;
  }

  std::vector<Sample> samples() const {
    std::lock_guard lock(mutex_);
    return samples_;
  }

 private:
  mutable std::mutex mutex_;
  std::unordered_set<std::string> names_;
  std::vector<Sample> samples_;
  uint32_t submissions_ = 0;
};

}  // namespace ferrule
