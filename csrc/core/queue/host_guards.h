// Keeps device work off the bytes that the host is reading or writing.
#pragma once

#include <algorithm>
#include <list>
#include <thread>

#include "core/queue/queued_uses.h"

namespace ferrule {

// One guard for each Queue::HostAccess in progress, oldest first. A guard keeps conflicting work
// from starting, if that work was queued after the access began.
//
// The queue's lock must be held for every call. Only `add` throws (bad_alloc).
class HostGuards {
 public:
  struct Guard {
    const Span& span;  // owned by the caller of `add`, and valid until `remove`
    bool writes;
    Position from;  // the end of the queue when the access began
    std::thread::id thread = std::this_thread::get_id();

    bool blocks(const Batch* batch, Position position) const {
      return position >= from && conflicts(batch, span, writes);
    }
  };
  using Handle = std::list<Guard>::const_iterator;

  Handle add(const Span& span, bool writes, Position from) {
    return guards_.insert(guards_.end(), {span, writes, from});
  }
  void remove(Handle guard) { guards_.erase(guard); }
  bool empty() const { return guards_.empty(); }

  // Whether any guard keeps `batch`, which is queued at `position` and may be null, from starting.
  bool any_blocks(const Batch* batch, Position position) const {
    return std::ranges::any_of(guards_, [&](const Guard& g) { return g.blocks(batch, position); });
  }
  // Like `any_blocks`, for the calling thread's own guards.
  bool this_thread_blocks(const Batch* batch, Position position) const {
    return std::ranges::any_of(guards_, [&](const Guard& guard) {
      return guard.thread == std::this_thread::get_id() && guard.blocks(batch, position);
    });
  }
  // Whether a host write that began before `guard` is still writing any of the guard's bytes.
  bool has_earlier_write(Handle guard) const {
    return std::any_of(guards_.begin(), guard, [&](const Guard& earlier) {
      return earlier.writes && earlier.span.overlaps(guard->span);
    });
  }

 private:
  std::list<Guard> guards_;
};

}  // namespace ferrule
