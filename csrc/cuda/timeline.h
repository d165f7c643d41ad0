// The stream that submissions run on, and how the host learns that they have ended: the stream
// writes each serial to pinned memory, which is quicker to see than an event or a host function.
// Where streams cannot write values, a kernel of one thread does.
#pragma once

#include <atomic>

#include "core/seam/backend.h"
#include "cuda/encoder.h"
#include "cuda/worker.h"

namespace ferrule::cuda {

using OwnedStream = Owned<Stream, &Driver::StreamDestroy>;
OwnedStream make_stream();

// The methods are those of Backend. It is made and destroyed with the context current.
class Timeline {
 public:
  Timeline(Context context, bool programmatic, uint32_t multiprocessors, bool can_write_values);
  ~Timeline();

  Stream stream() const { return stream_.get(); }
  void submit(const Submission& submission, uint64_t serial);
  uint64_t wait(uint64_t serial, std::chrono::nanoseconds timeout);
  std::optional<Fault> finish(uint64_t serial);
  // Waits until the driver has all that was submitted.
  bool flush(std::chrono::nanoseconds timeout);
  // Waits until all that was submitted has ended.
  bool drain(std::chrono::nanoseconds timeout);

 private:
  using Clock = std::chrono::steady_clock;

  // What the device writes: the other side is FrFaultLog in kernels/cuda/abi.h.
  struct PinnedState {
    std::atomic<uint64_t> ended;
    Fault faults[kMaxInFlight];
  };
  struct Slot {
    const Submission* submission = nullptr;
    uint64_t entries_before = 0;  // of all earlier submissions
    std::vector<OwnedEvent> events = {};
    std::optional<Error> launch_error = {};
  };

  uint64_t ended() const { return pinned_->ended.load(std::memory_order_acquire); }
  bool driver_has_room(uint64_t serial) const;
  void wait_for_room(uint64_t serial);
  void launch(uint64_t serial);
  Status signal_end(uint64_t serial);
  void check_health();
  void read_timings(Slot& slot);

  const std::unique_ptr<Kernel> copy_fill_kernel_;
  const std::unique_ptr<Kernel> write_value_kernel_;  // null if the stream can write values
  const OwnedStream stream_ = make_stream();
  Owned<PinnedState*, &Driver::MemFreeHost> pinned_;
  LaunchTarget target_;
  Encoder encoder_{target_, stream_.get()};

  std::mutex encoding_mutex_;  // held while a submission is being read
  std::mutex mutex_;
  std::condition_variable launched_one_;
  std::array<Slot, kMaxInFlight> slots_;
  uint64_t submitted_ = 0, launched_ = 0;
  uint64_t total_entries_ = 0;
  std::atomic<Status> fatal_ = Status::Success;
  std::atomic<Clock::time_point> next_health_check_ = Clock::time_point();
  std::atomic<uint64_t> spun_for_ = 0;

  OwnedEvent last_event_;  // at `clock_` nanoseconds
  uint64_t clock_ = 0;
  Worker launcher_{"ferrule-launch"};
};

}  // namespace ferrule::cuda
