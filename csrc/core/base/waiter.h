// The caller's side of a call that may block. The bindings derive from it to release Python's lock
// and notice Ctrl-C. The core holds no lock of its own in any of these but `check_may_wait`.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <optional>
#include <string>

namespace ferrule {

class Waiter {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::nanoseconds kSlice = std::chrono::milliseconds(50);

  explicit Waiter(std::optional<Clock::duration> timeout = {}) {
    if (timeout) deadline_ = Clock::now() + *timeout;
  }
  virtual ~Waiter() = default;

  // Runs something slow that does not wait for submitted work.
  virtual void unlocked(const std::function<void()>& slow) { slow(); }
  // Throws to give up the call.
  virtual void check_interrupt() {}
  // Throws if this thread must not wait for work to end.
  virtual void check_may_wait() {}
  virtual void warn(const std::string&) {}

  // Calls `nap(longest)` once, unless the deadline has passed.
  template <class Nap>
  bool sleep(Nap nap) {
    std::chrono::nanoseconds slice = kSlice;
    if (deadline_) slice = std::min<std::chrono::nanoseconds>(slice, *deadline_ - Clock::now());
    if (slice.count() <= 0) return false;
    check_interrupt();
    unlocked([&] { nap(slice); });
    return true;
  }

 private:
  std::optional<Clock::time_point> deadline_;
};

}  // namespace ferrule
