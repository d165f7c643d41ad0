// The deadline and the hooks of a call that may block. The bindings derive from Waiter to release
// the GIL and to notice Ctrl-C. The core calls the hooks with none of its own locks held, except
// `check_may_wait`.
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

  // Runs `slow`, which must not use Python, with the GIL released.
  virtual void unlocked(const std::function<void()>& slow) { slow(); }
  // Throws to abandon the call, as on Ctrl-C.
  virtual void check_interrupt() {}
  // Throws if this thread must not wait for work to end, as in a completion callback.
  virtual void check_may_wait() {}
  virtual void warn(const std::string&) {}

  // Calls `nap(longest)` once, with at most kSlice. Past the deadline, it returns false instead.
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
