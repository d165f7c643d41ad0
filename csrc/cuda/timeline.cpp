#include "cuda/timeline.h"

#include <utility>

#include "core/base/spin.h"

namespace ferrule::cuda {
namespace {

using namespace std::chrono_literals;

// Back-pressure, in entries of the driver's launch queue. A submission of up to kMaxInlineEntries
// is launched on the caller's thread. No thread launches while more than kMaxQueuedEntries are
// waiting: a launch into a full queue blocks inside the driver, and blocks other threads' driver
// calls too, where Ctrl-C cannot interrupt them.
constexpr size_t kMaxInlineEntries = 64, kMaxQueuedEntries = 256;
constexpr std::chrono::nanoseconds kMaxSpin = 4ms, kPollInterval = 50us, kHealthCheckInterval = 2ms;

constexpr size_t kPrintCounterBytes = offsetof(PrintLog, words);

uint64_t nanoseconds_between(const OwnedEvent& from, const OwnedEvent& to) {
  float milliseconds;
  check(cu.EventElapsedTime(&milliseconds, from.get(), to.get()), "reading a timestamp");
  return uint64_t(std::max(milliseconds, 0.f) * 1e6);
}

}  // namespace

OwnedStream make_stream() {
  Stream stream;
  check(cu.StreamCreate(&stream, kNonBlocking), "creating a stream");
  return OwnedStream(stream);
}

Timeline::Timeline(Context context, bool programmatic, uint32_t multiprocessors,
                   bool can_write_values)
    : copy_fill_kernel_(load_copy_fill_kernel(context, programmatic)),
      write_value_kernel_(can_write_values ? nullptr : load_write_value_kernel(context)),
      target_{context, programmatic, multiprocessors, log_.address(), copy_fill_kernel_->function} {
  idle_logs_.reserve(kMaxPrintsInFlight);
}

Timeline::~Timeline() {
  launcher_.drain();
  // The host can see the last serial just before the stream operation that wrote it has completed.
  if (is_away_) print_failure(cu.EventSynchronize(handover_.get()), "closing the device");
  print_failure(cu.StreamSynchronize(stream_.get()), "closing the device");
}

void Timeline::switch_to(Stream stream) {
  if (stream == encoder_.stream()) return;
  if (!is_away_) check(cu.EventRecord(handover_.get(), stream_.get()), "changing streams");
  check(cu.StreamWaitEvent(stream, handover_.get(), 0), "changing streams");
  encoder_.set_stream(stream);
  is_away_ = stream != stream_.get();
}

Stream Timeline::rejoined_stream() {
  if (is_away_) {
    std::lock_guard encoding(encoding_mutex_);
    switch_to(stream_.get());
  }
  return stream_.get();
}

Timeline::PinnedLog Timeline::take_print_log() {
  if (!idle_logs_.empty()) {
    PinnedLog log = std::move(idle_logs_.back());
    idle_logs_.pop_back();
    return log;
  }
  const ContextScope scope(target_.context);
  void* pinned;
  check(cu.MemHostAlloc(&pinned, sizeof(PrintLog), kPortableAndMapped), "pinning a print log");
  return PinnedLog(new (pinned) PrintLog);
}

void Timeline::submit(const Submission& submission, uint64_t serial) {
  const size_t entries = (submission.batch->prints ? 3 : 1) + Encoder::queue_entries(submission);
  std::unique_lock lock(mutex_);
  Slot& slot = slots_[serial % kMaxInFlight] = {&submission, total_entries_};
  if (submission.batch->prints) slot.prints = take_print_log();
  // For another library's stream the caller must wait for the launch in any case.
  const bool launch_inline = launched_ == serial - 1 &&
                             (entries <= kMaxInlineEntries || submission.stream) &&
                             driver_has_room(serial);
  if (!launch_inline) {
    launcher_.post([this, serial] {
      wait_for_room(serial);
      launch(serial);
    });
  }
  total_entries_ += entries;
  submitted_ = serial;
  lock.unlock();
  if (launch_inline) launch(serial);
}

// Whether the driver's launch queue has at most kMaxQueuedEntries between the running submission
// and `serial`. The running submission is not counted, so that however large it is, the next
// submission can be queued behind it.
bool Timeline::driver_has_room(uint64_t serial) const {
  const uint64_t first_waiting = std::min(ended() + 2, serial);
  return slots_[serial % kMaxInFlight].entries_before -
             slots_[first_waiting % kMaxInFlight].entries_before <=
         kMaxQueuedEntries;
}

void Timeline::wait_for_room(uint64_t serial) {
  while (fatal_ == Status::Success) {
    {
      std::lock_guard lock(mutex_);
      if (driver_has_room(serial)) return;
    }
    std::this_thread::sleep_for(kPollInterval);
    check_health();
  }
}

void Timeline::launch(uint64_t serial) {
  const ContextScope scope(target_.context);
  std::lock_guard encoding(encoding_mutex_);
  std::unique_lock lock(mutex_);
  Slot& slot = slots_[serial % kMaxInFlight];
  lock.unlock();

  std::vector<OwnedEvent> events;
  Failure launch_error;
  try {
    // Once the device is lost, the core may have freed the submission, so do not read it.
    if (fatal_ == Status::Success) {
      const uintptr_t foreign = slot.submission->stream;
      switch_to(foreign ? reinterpret_cast<Stream>(foreign) : stream_.get());
      if (slot.submission->timings) {
        events = encoder_.encode_timed(*slot.submission);
      } else {
        encoder_.encode(*slot.submission);
      }
    }
  } catch (const Error& error) {
    // `finish` reports this. If the error was sticky, `signal_end` fails too, the submission never
    // ends, and `wait` throws DeviceLost instead.
    launch_error = std::make_shared<Error>(
        error.code() == Errc::OutOfMemory ? error.code() : Errc::Dispatch, error.what());
  } catch (const std::bad_alloc&) {
    launch_error = std::make_shared<Error>(Errc::OutOfMemory,
                                           "the host ran out of memory while it launched the work");
  }
  if (launch_error || !events.empty()) {
    std::lock_guard relock(mutex_);
    slot.events = std::move(events);
    slot.launch_error = std::move(launch_error);
  }
  // Without the serial, waiters would hang, and a log that is not emptied would give its text to
  // the next submission. So any error here loses the device.
  Status status = slot.prints ? collect_prints(*slot.prints) : Status::Success;
  if (status == Status::Success) status = signal_end(serial);
  if (status == Status::Success && is_away_)
    status = cu.EventRecord(handover_.get(), encoder_.stream());
  if (status != Status::Success) fatal_ = status;
  lock.lock();
  launched_ = serial;
  launched_one_.notify_all();
}

// Only the GPU knows how much of the log is used, so all of it is copied.
Status Timeline::collect_prints(PrintLog& into) {
  const uint64_t log = log_.print_log();
  const Status copied = cu.MemcpyDtoHAsync(&into, log, sizeof into, encoder_.stream());
  return copied == Status::Success ? cu.MemsetD8Async(log, 0, kPrintCounterBytes, encoder_.stream())
                                   : copied;
}

Status Timeline::signal_end(uint64_t serial) {
  uint64_t address = reinterpret_cast<uintptr_t>(&log_.ended());
  if (!write_value_kernel_) return cu.StreamWriteValue64(encoder_.stream(), address, serial, 0);
  const LaunchConfig one_thread{{{1, 1, 1}, {1, 1, 1}, 0}, encoder_.stream(), nullptr, 0};
  void* arguments[] = {&address, &serial};
  return cu.LaunchKernelEx(&one_thread, write_value_kernel_->function, arguments, nullptr);
}

bool Timeline::flush(std::chrono::nanoseconds timeout) {
  std::unique_lock lock(mutex_);
  const auto launched = [&, serial = submitted_] { return launched_ >= serial; };
  return launched() || (timeout > 0ns && launched_one_.wait_for(lock, timeout, launched));
}

bool Timeline::drain(std::chrono::nanoseconds timeout) {
  std::unique_lock lock(mutex_);
  const uint64_t serial = submitted_;
  lock.unlock();
  return wait(serial, timeout) >= serial;
}

// A stream that has faulted writes no more serials, so polling the pinned memory would hang. Only a
// driver call reveals the fault.
void Timeline::check_health() {
  const Clock::time_point now = Clock::now();
  if (fatal_ != Status::Success || now < next_health_check_.load()) return;
  // Skip the query during a launch, which may be blocked in the driver, and which will see any
  // fault itself.
  const std::unique_lock encoding(encoding_mutex_, std::try_to_lock);
  if (!encoding) return;
  next_health_check_ = now + kHealthCheckInterval;
  const ContextScope scope(target_.context);
  if (const Status status = cu.StreamQuery(stream_.get()); is_sticky(status)) fatal_ = status;
}

uint64_t Timeline::wait(uint64_t serial, std::chrono::nanoseconds timeout) {
  const auto has_ended = [&] { return ended() >= serial; };
  if (has_ended()) return ended();
  const Clock::time_point deadline = Clock::now() + timeout;
  if (timeout > 0ns && spun_for_.exchange(serial) != serial) {
    spin_until(has_ended, std::min(timeout, kMaxSpin));
  }
  while (!has_ended()) {
    check_health();
    if (fatal_ != Status::Success && !has_ended()) {
      // After DeviceLost the core may free its submissions, so wait until no launch is reading one.
      std::lock_guard encoding(encoding_mutex_);
      fail(Errc::DeviceLost, "the GPU faulted: ", describe(fatal_),
           "; look at unchecked and native kernels, and restart the process to use CUDA again");
    }
    if (Clock::now() >= deadline) break;
    std::this_thread::sleep_for(kPollInterval);
  }
  return ended();
}

void Timeline::read_timings(Slot& slot) {
  const ContextScope scope(target_.context);
  std::vector<OwnedEvent> events = std::move(slot.events);
  const auto time_of = [&](OwnedEvent& event) {
    if (last_event_) clock_ += nanoseconds_between(last_event_, event);
    last_event_ = std::move(event);
    return clock_;
  };
  auto next = events.begin();
  for (uint32_t index : slot.submission->batch->order) {
    const uint64_t begin = time_of(*next++);
    const uint64_t end = time_of(*next++);
    slot.submission->timings[index] = {begin, end};
  }
}

Report Timeline::finish(uint64_t serial) {
  Report report;
  report.fault = log_.take(serial);
  std::unique_lock lock(mutex_);
  Slot& slot = slots_[serial % kMaxInFlight];
  if (slot.prints) report.prints = Report::Prints(*idle_logs_.emplace_back(std::move(slot.prints)));
  lock.unlock();
  report.refusal = slot.launch_error;
  if (!slot.events.empty()) read_timings(slot);
  return report;
}

}  // namespace ferrule::cuda
