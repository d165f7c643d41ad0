// Runs work on another library's memory, as one of that library's own operations would run.
//
// The memory is borrowed: nothing here keeps it alive. That is safe because of when `run` returns.
// With a stream, the work is on that stream by then, ahead of whatever the library next does with
// the memory. Without one, the work has ended. So Ctrl-C does not interrupt `run` once it submits.
#pragma once

#include "core/api/device.h"

namespace ferrule {

// One call from the other library. For one thread.
class Guest {
 public:
  // The library's memory is `on_host`, or else the device's. `stream` is its current stream, and is
  // 0 exactly if the device has no streams. Work on a stream fails after its own call has returned,
  // so this throws any such error that has not been reported. It throws State if the queue is held.
  Guest(std::shared_ptr<Device> device, bool on_host, uintptr_t stream);
  ~Guest();
  Guest(const Guest&) = delete;

  Device& device() const { return *device_; }
  // Whether the stream is capturing a graph. `run` then adds the work to that graph, whose replays
  // are not ordered with the device's submissions.
  bool is_captured() const { return is_captured_; }

  // `nbytes` is above 0. If the result has a Memory::handle, it can be used only while this lives.
  BufferRef borrow(Shared memory, size_t nbytes, bool read_only);
  // Throws the work's error, if it has waited for the work.
  void run(Step step, Waiter& waiter) const;

 private:
  void capture(Step& step, Waiter& waiter) const;

  const std::shared_ptr<Device> device_;
  const bool on_host_;
  const uintptr_t stream_;
  bool is_captured_ = false;
  std::vector<Memory> held_;  // what the backend holds on to for this call
};

}  // namespace ferrule
