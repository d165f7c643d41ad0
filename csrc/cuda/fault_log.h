// Where kernels report failed checks and print: the host's side of FrFaultLog, in
// kernels/cuda/abi.h.
#pragma once

#include <atomic>

#include "core/seam/backend.h"
#include "cuda/driver.h"

namespace ferrule::cuda {

// Construct and destroy it with the context current, and destroy it only once no kernel uses it.
class FaultLog {
 public:
  // Writes the log through `stream`, and waits for that.
  explicit FaultLog(Stream stream);

  // Device addresses: of the FrFaultLog, and of the PrintLog inside it.
  uint64_t address() const { return header_.address; }
  uint64_t print_log() const;
  // In pinned memory. A kernel reports its fault under the serial that follows this one.
  std::atomic<uint64_t>& ended() const { return pinned_->ended; }
  // Removes and returns the fault that was reported under `serial`.
  std::optional<Fault> take(uint64_t serial);

 private:
  struct Pinned {
    std::atomic<uint64_t> ended;
    Fault faults[kMaxInFlight];  // indexed by serial % kMaxInFlight
  };
  struct DeviceMemory {
    ~DeviceMemory();
    uint64_t address = 0;
  };

  Owned<Pinned*, &Driver::MemFreeHost> pinned_;
  DeviceMemory header_;
};

}  // namespace ferrule::cuda
