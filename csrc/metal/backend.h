// What both paths share of the Metal backend. core/seam/backend.h has the contract of each method.
//
//   submit  takes SubmissionResources from the pool, and has the path's Encoder commit the work.
//   wait    waits for Metal to report on each of the command buffers (timeline.h).
//   finish  reads the fault record and the print log, and recycles the resources.
//
// Our command buffers retain nothing. So, until `finish`, the core keeps a submission's buffers and
// pipelines alive, and this class keeps its SubmissionResources alive.
//
// Calls to `submit` never overlap, so what only encoding uses needs no lock. Any thread may call
// in, so each method that calls Metal opens an autorelease pool.
#pragma once

#include <deque>
#include <mutex>

#include "core/seam/backend.h"
#include "metal/encoder.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

class MetalBackend : public Backend {
 public:
  const DeviceInfo& info() const override { return info_; }

  Memory allocate(size_t nbytes, Placement placement) override;
  Memory import(std::byte* host, size_t nbytes, bool read_only) override;
  Memory adopt(Shared shared, size_t nbytes) override;
  Shared share(const Memory& memory) const override;
  void release(const Memory& memory) noexcept override { manager_.release(memory); }
  void release_all(std::span<const Memory> all) noexcept override { manager_.release_all(all); }
  void trim() noexcept override;

  void submit(const Submission& submission, uint64_t serial) override;
  uint64_t wait(uint64_t serial, std::chrono::nanoseconds timeout) override;
  Report finish(uint64_t serial) override;

 protected:
  // `path` ends the device's name, and `target` names the language version.
  MetalBackend(id<MTLDevice> device, const char* path, const char* target,
               std::shared_ptr<const Compiler> compiler, std::unique_ptr<Residency> residency);

  // Runs the path's Encoder on the submission.
  virtual void encode(const Submission& submission, const Encoder::Context& context) = 0;

  id<MTLDevice> device_;
  const DeviceInfo info_;
  const WorkLimit limit_;
  const std::shared_ptr<const Compiler> compiler_;
  const Builtins builtins_;
  MemoryManager manager_;
  const InternalBuffer shared_report_;  // holds a SharedReport

 private:
  SubmissionResourcePool resource_pool_;
  Timeline timeline_;
  std::mutex mutex_;                                            // guards `in_flight_`
  std::deque<std::unique_ptr<SubmissionResources>> in_flight_;  // oldest serial first
};

API_AVAILABLE_END
}  // namespace ferrule::metal
