// Carries what kernels print from the queues to the program's output.
//
// The thread that retires a submission holds the queue's lock, and may be one that must never call
// Python. So it only adds a Printout to a list. A thread that waits for work writes that list out
// before its wait returns, and a background thread writes what nobody has waited for.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <thread>

#include "core/base/notifier.h"
#include "core/base/waiter.h"
#include "core/seam/backend.h"

namespace ferrule {

// Bounds the memory of one queue's print logs. A submission that prints needs a ticket to start,
// and keeps the ticket until its text has been written.
class PrintQuota {
 public:
  using Ticket = std::shared_ptr<void>;  // any thread may drop it, even after the quota has gone

  // `notifier` is notified whenever a ticket comes back.
  explicit PrintQuota(std::shared_ptr<Notifier> notifier) : notifier_(std::move(notifier)) {}

  // The queue's lock must be held for both.
  bool is_used_up() const { return *taken_ >= kMaxPrintsInFlight; }
  Ticket take();

 private:
  const std::shared_ptr<Notifier> notifier_;
  const std::shared_ptr<std::atomic<size_t>> taken_ = std::make_shared<std::atomic<size_t>>(0);
};

// What one submission printed. It does not refer to its device, which it may outlive.
struct Printout {
  // Keeps the records up to the first that no kernel of `batch` could have written.
  Printout(Report::Prints prints, const Batch& batch, PrintQuota::Ticket ticket);

  std::vector<Word> records;            // as in PrintLog::words
  std::map<Word, PrintFormat> formats;  // by the first word of a record
  uint64_t dropped;                     // the records that found the log full
  bool overwritten = false;             // a stray store damaged the log, and the rest of it is lost
  PrintQuota::Ticket ticket;
};

// The unwritten printouts of all devices, oldest first. Thread-safe, and its calls take no queue's
// lock. After a fork, the child must not call it.
class Printouts {
 public:
  // Formats and writes a printout. It runs where a Waiter's hooks run, and may throw as they do.
  using Writer = void (*)(const Printout&);
  static constexpr uint64_t kAll = UINT64_MAX;  // as a count: those that exist now

  static Printouts& of_process();

  // Call this before any work prints. Without a writer, `flush` discards the printouts.
  void set_writer(Writer writer) { writer_ = writer; }

  // Notes that work which prints has been submitted, and so that a background thread is needed.
  static void expect() { expected_.store(true, std::memory_order_relaxed); }
  static bool are_expected() { return expected_.load(std::memory_order_relaxed); }

  // Returns how many printouts the process has made, this one included.
  uint64_t add(Printout printout);
  // Returns once the first `count` printouts have been written, by this thread or by another. With
  // none to write, it costs one load. Another thread's write may be blocked by a lock that the
  // caller holds, so the call gives up on one write after ten seconds, or at the waiter's deadline.
  static void flush(uint64_t count, Waiter& waiter) {
    if (written_.load(std::memory_order_acquire) < count) of_process().write_until(count, waiter);
  }
  // Writes the oldest printout and returns true, unless the first `count` have been written or a
  // thread is writing.
  static bool try_write_one(uint64_t count) {
    return written_.load(std::memory_order_acquire) < count && of_process().write_oldest_if_free();
  }

  // For the background thread. `await_unclaimed` blocks until there are printouts, and then leaves
  // waiting threads a moment to write them. Pass its result to `flush`.
  uint64_t await_unclaimed();

 private:
  void write_until(uint64_t count, Waiter& waiter);
  bool write_oldest_if_free();
  // Call these two with `lock` held. `write_oldest` releases it while the writer runs.
  bool is_reentered_locked();
  void write_oldest(std::unique_lock<std::mutex>& lock);

  static inline std::atomic<bool> expected_ = false;
  static inline std::atomic<uint64_t> written_ = 0;  // changes only under `mutex_`
  Writer writer_ = nullptr;
  Notifier changed_;
  std::mutex mutex_;  // guards the members below
  std::deque<Printout> list_;
  uint64_t added_ = 0;
  std::thread::id writing_thread_;  // only one thread writes at a time, which keeps the order
  Waiter::Clock::time_point writing_since_;
};

}  // namespace ferrule
