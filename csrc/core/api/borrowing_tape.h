// A tape whose operands are another library's memory, and may lie somewhere else at each replay.
//
// It keeps no operand alive, and touches one only in a replay that names it. A move rewrites the
// addresses in the commands that use the operand, and keeps the schedule and what the backend has
// prepared. So a replay costs in proportion to what has moved since the last.
#pragma once

#include "core/api/guest.h"

namespace ferrule {

// Thread-safe.
class BorrowingTape {
 public:
  // `recording` has no Param and no Indirect command. It was recorded on `operands`, each of which
  // is null or a buffer of its own from Guest::borrow, and on `arena`, which is null or any buffer.
  BorrowingTape(Device& device, const Recording& recording, std::span<const BufferRef> operands,
                const BufferRef& arena);

  // Runs the work with operand n at `places[n]`. Nothing is checked: each place must be aligned as
  // at the recording, a written operand must overlap the others just as it did then, and `arena`
  // must hold what the recording uses of it.
  void replay(Guest& guest, std::span<const Shared> places, const BufferRef& arena, Waiter& waiter);

 private:
  struct Operand {
    size_t nbytes = 0;
    bool read_only = false;
    Shared place = {};  // in `recording_`; null until the first replay
    std::vector<uint32_t> ranges = {}, commands = {};

    void move(Recording& recording, const BufferRef& to) const;
  };

  // The recording to move operands in, which no submission holds. Needs `mutex_` held.
  std::shared_ptr<Recording> editable();

  std::mutex mutex_;
  std::shared_ptr<Recording> recording_;
  std::shared_ptr<Prepared> prepared_;
  std::vector<Operand> operands_;
  Operand arena_;
  std::weak_ptr<const Buffer> last_arena_;
  // The backend holds on to borrowed memory, as Metal does. Each replay then borrows every operand
  // anew, in a copy of `recording_` that ends with the work.
  bool borrows_anew_ = false;
};

}  // namespace ferrule
