// The stream that submissions run on, and how the host learns that they have ended.
//
// After each submission the stream writes its serial to pinned host memory, which the host polls.
// That has less latency than an event or a host function. Where cuStreamWriteValue64 is
// unavailable, a one-thread kernel does the write.
//
// A submission may name another library's stream, and then all of this happens there. An event
// orders each change of stream, so submissions still run one at a time.
//
// All kernels print to one log in device memory, where atomics are fast. Between a submission that
// prints and its serial, the stream copies that log to the submission's pinned log, and empties it.
#pragma once

#include <atomic>

#include "core/seam/backend.h"
#include "cuda/encoder.h"
#include "cuda/fault_log.h"
#include "cuda/worker.h"

namespace ferrule::cuda {

using OwnedStream = Owned<Stream, &Driver::StreamDestroy>;
OwnedStream make_stream();

// `submit`, `wait` and `finish` have the contracts of Backend's. Construct and destroy it with the
// context current.
//
// `submit` launches short work on the calling thread, and hands the rest to a launcher thread;
// launches stay in serial order. If the driver refuses part of a submission, `finish` reports
// that error. After a sticky error, `wait` throws DeviceLost.
class Timeline {
 public:
  Timeline(Context context, bool programmatic, uint32_t multiprocessors, bool can_write_values);
  ~Timeline();

  const LaunchTarget& target() const { return target_; }
  // Returns our own stream, which from now on is ordered after every launch so far.
  Stream rejoined_stream();
  void submit(const Submission& submission, uint64_t serial);
  uint64_t wait(uint64_t serial, std::chrono::nanoseconds timeout);
  Report finish(uint64_t serial);
  // Waits until every submission so far is on the stream. False on a timeout.
  bool flush(std::chrono::nanoseconds timeout);
  // Waits until every submission so far has ended. False on a timeout.
  bool drain(std::chrono::nanoseconds timeout);

 private:
  using Clock = std::chrono::steady_clock;

  using PinnedLog = Owned<PrintLog*, &Driver::MemFreeHost>;
  // A submission in flight.
  struct Slot {
    const Submission* submission = nullptr;
    uint64_t entries_before = 0;          // the launch queue entries of all earlier submissions
    std::vector<OwnedEvent> events = {};  // from Encoder::encode_timed
    Failure launch_error = {};
    PinnedLog prints = {};  // null unless the submission prints
  };

  uint64_t ended() const { return log_.ended().load(std::memory_order_acquire); }
  // Call with `mutex_` held.
  bool driver_has_room(uint64_t serial) const;
  void wait_for_room(uint64_t serial);
  void launch(uint64_t serial);
  // Call with `encoding_mutex_` held.
  void switch_to(Stream stream);
  // Call with `mutex_` held. Throws OutOfMemory.
  PinnedLog take_print_log();
  Status collect_prints(PrintLog& into);
  Status signal_end(uint64_t serial);
  void check_health();
  void read_timings(Slot& slot);

  const std::unique_ptr<Kernel> copy_fill_kernel_;
  const std::unique_ptr<Kernel> write_value_kernel_;  // null if cuStreamWriteValue64 works
  const OwnedStream stream_ = make_stream();
  // Recorded after each launch on another library's stream. Later would not do: by then that stream
  // may be gone, or be capturing.
  const OwnedEvent handover_ = make_event(kNoTiming);
  std::atomic<bool> is_away_ = false;  // the encoder's stream is another library's
  FaultLog log_{stream_.get()};
  LaunchTarget target_;
  Encoder encoder_{target_, stream_.get()};

  // Held throughout `launch`, which reads the core's Submission. Taken before `mutex_`.
  std::mutex encoding_mutex_;
  std::mutex mutex_;  // guards the members from `slots_` to `total_entries_`
  std::condition_variable launched_one_;
  std::array<Slot, kMaxInFlight> slots_;
  // Kept until the device closes, since freeing pinned memory waits for the GPU.
  std::vector<PinnedLog> idle_logs_;
  uint64_t submitted_ = 0, launched_ = 0;
  uint64_t total_entries_ = 0;
  std::atomic<Status> fatal_ = Status::Success;  // the error that lost the device
  std::atomic<Clock::time_point> next_health_check_ = Clock::time_point();
  std::atomic<uint64_t> spun_for_ = 0;  // the last serial that `wait` spun for: it spins only once

  // CUDA gives only the time between two events, so the profile's clock is a running sum. `clock_`
  // is the time of `last_event_`, in nanoseconds.
  OwnedEvent last_event_;
  uint64_t clock_ = 0;
  Worker launcher_{"ferrule-launch"};
};

}  // namespace ferrule::cuda
