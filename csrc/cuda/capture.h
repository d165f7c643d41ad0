// Adds work to a graph that another library is capturing.
//
// That library replays its graph when it likes, so the work has no serial. Its kernels report to a
// fault log of their own, whose serial the host raises whenever it takes a fault.
#pragma once

#include <mutex>

#include "cuda/fault_log.h"
#include "cuda/kernel.h"

namespace ferrule::cuda {

// Thread-safe. `capture` and the destructor need the context to be current.
class Capturer {
 public:
  // `setup` is a stream of ours, on which the first capture writes the fault log.
  Capturer(const LaunchTarget& target, Stream setup) : target_(target), setup_(setup) {}

  // Backend::capture and Backend::take_captured_fault.
  void capture(const Submission& submission, std::shared_ptr<const void> owner);
  std::optional<Fault> take_fault();

 private:
  std::mutex mutex_;
  LaunchTarget target_;  // does not change once there is a `log_`
  const Stream setup_;
  std::optional<FaultLog> log_;
};

}  // namespace ferrule::cuda
