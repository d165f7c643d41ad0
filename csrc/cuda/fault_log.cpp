#include "cuda/fault_log.h"

#include <utility>

namespace ferrule::cuda {
namespace {

// The fields of FrFaultLog that come before its PrintLog.
struct LogHeader {
  uint64_t claimed;
  const void* ended;
  Fault* records;
};

}  // namespace

FaultLog::FaultLog(Stream stream) {
  void* pinned;
  check(cu.MemHostAlloc(&pinned, sizeof(Pinned), kPortableAndMapped), "pinning host memory");
  pinned_.reset(new (pinned) Pinned{});
  const LogHeader header{0, &pinned_->ended, pinned_->faults};
  check(cu.MemAlloc(&header_.address, sizeof header + sizeof(PrintLog)),
        "allocating the fault log");
  check(cu.MemcpyHtoDAsync(address(), &header, sizeof header, stream), "writing the fault log");
  check(cu.MemsetD8Async(print_log(), 0, sizeof(PrintLog), stream), "clearing the print log");
  check(cu.StreamSynchronize(stream), "writing the fault log");
}

FaultLog::DeviceMemory::~DeviceMemory() {
  if (address) print_failure(cu.MemFree(address), "freeing the fault log");
}

uint64_t FaultLog::print_log() const { return address() + sizeof(LogHeader); }

std::optional<Fault> FaultLog::take(uint64_t serial) {
  Fault& fault = pinned_->faults[serial % kMaxInFlight];
  return fault.site ? std::optional(std::exchange(fault, {})) : std::nullopt;
}

}  // namespace ferrule::cuda
