// Which Command::Order flags each recorded command gets.
#pragma once

#include "core/seam/batch.h"

namespace ferrule {

// Who places the barriers between commands.
enum class Barriers : uint8_t {
  Auto,      // the scheduler: the fewest that the hazards allow
  Always,    // one before every command, so commands run in recorded order
  Explicit,  // the user, inside a Binder scope. The scope as a whole is ordered by its hazards
};

// The flags that the barrier mode gives every command, and the flags that are pending for the next
// command alone. A call that records nothing, such as an empty dispatch, leaves them pending.
class OrderFlags {
 public:
  // With Barriers::Explicit, this starts a new scope.
  explicit OrderFlags(Barriers mode) {
    if (mode == Barriers::Always) every_ = Command::kBarrierBefore;
    if (mode == Barriers::Explicit) every_ = Command::kExplicit;
    next_ = every_;
    if (mode == Barriers::Explicit) next_ |= Command::kOpensScope;
  }

  uint8_t next() const { return next_; }
  // Call this once a command has taken `next()`.
  void clear_pending() { next_ = every_; }

  void add_barrier() { next_ |= Command::kBarrierBefore; }
  // An explicit scope finds no hazards between its commands, so work that must run in order needs a
  // barrier on each side. There is nothing to separate before the scope's first command.
  void add_barrier_if_explicit() {
    if (is_explicit() && !(next_ & Command::kOpensScope)) add_barrier();
  }
  void track_next_if_explicit() {
    if (is_explicit()) next_ |= Command::kTracked;
  }
  void untrack_next() { next_ &= ~Command::kTracked; }

  // Sets the flags for a command that is copied from another recording, such as a tape's.
  // `recorded` is the command's flags there, and `destination` is this recorder's state before the
  // copy began. A command in an explicit scope keeps its flags. Any other also gets this recorder's
  // barrier mode.
  void prepare_copy(uint8_t recorded, const OrderFlags& destination) {
    const bool in_scope = recorded & Command::kExplicit;
    // The previous command may have been dropped, as when a Param's value makes its grid empty. Its
    // barrier then passes to this command, and so does its role of opening a scope.
    uint8_t inherited = next_ & Command::kBarrierBefore;
    if (in_scope) inherited |= next_ & Command::kOpensScope;
    every_ = in_scope ? uint8_t{Command::kExplicit} : destination.every_;
    next_ = recorded | inherited | every_;
  }
  // Returns to the destination's mode after the last copy, with nothing pending.
  void end_copying(const OrderFlags& destination) {
    every_ = destination.every_;
    clear_pending();
  }

 private:
  bool is_explicit() const { return every_ & Command::kExplicit; }

  uint8_t every_ = 0;
  uint8_t next_ = 0;  // includes `every_`
};

}  // namespace ferrule
