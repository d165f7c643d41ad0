// Recorded work, checked and scheduled: what a backend translates.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "core/base/abi.h"
#include "core/seam/memory.h"
#include "core/seam/pipeline.h"

namespace ferrule {

// The argument block of a copy. Its ranges never overlap, and it is never empty.
struct CopyArgs {
  uint64_t source, destination, nbytes;
};

// The argument block of a fill, which is never empty. `pattern` is `width` (1, 2, 4 or 8) bytes,
// the shortest unit that repeats, and the destination is aligned to it.
struct FillArgs {
  uint64_t destination, nbytes, pattern, width;
};

// One use of a range by a command.
struct Binding {
  uint32_t range : 31;  // in Batch::ranges
  uint32_t writes : 1;
};

struct Command {
  enum class Kind : uint8_t { Dispatch, Copy, Fill, Indirect };
  // Flags that tell the scheduler about the user's barriers. A backend needs only `level`.
  enum Order : uint8_t {
    kBarrierBefore = 1,  // from Binder::barrier or Barriers::Always
    kExplicit = 2,       // the command is in a scope with Barriers::Explicit
    kOpensScope = 4,     // the command is the first of an explicit scope
    // Within its explicit scope, the command is ordered after earlier kTracked commands that it has
    // a hazard with. This is set where the user's barriers cannot be relied on: for the commands of
    // an indirect command buffer, and for commands that a rebind has given a new overlap.
    kTracked = 8,
  };

  const Pipeline* pipeline;  // null unless it is a dispatch
  // Where its argument block starts, in Batch::words or, if it `varies`, in Submission::values. For
  // an Indirect command, its index in Batch::indirect.
  uint32_t first_word;
  uint32_t first_binding;  // in Batch::bindings
  uint32_t level;          // commands of one level may run concurrently, after all lower levels
  uint8_t binding_count;
  Kind kind;
  bool varies;    // its argument block depends on a Param, so each submission has its own copy
  uint8_t order;  // Order flags

  // The name in messages and profiles. Not meaningful for an Indirect command.
  std::string name() const {
    return pipeline ? pipeline->name : kind == Kind::Copy ? "copy" : "fill";
  }
};

// A distinct span that a batch uses. It keeps the memory alive.
struct Range : Span {
  bool written = false;
};

// What a backend built to replay one batch cheaply: a graph, argument tables or an ICB.
struct Prepared {
  virtual ~Prepared() = default;

  // It does not refer to its batch, and also serves any later revision: see Batch::revisions.
  bool follows_moves = false;
};

struct Batch;

// When one command ran, in nanoseconds of the backend's own monotonic clock.
struct Interval {
  uint64_t begin = 0, end = 0;
};

// One run of a batch.
struct Submission {
  std::shared_ptr<const Batch> batch;
  std::shared_ptr<Prepared> prepared;  // null unless it replays a tape or executes an ICB
  std::vector<Word> values;            // the argument blocks that vary, with this run's values
  // Null unless the device is profiled. The batch then has no Indirect command, `prepared` is null,
  // and the backend fills in one interval per command, by recorded order, before `finish` returns.
  Interval* timings = nullptr;
  // Unless this is 0, the work runs on this stream of another library's, after that stream's
  // earlier work. It still takes its turn among the submissions.
  uintptr_t stream = 0;
  // The thread, if any, that waits for the work at once and cannot be interrupted. A backend may
  // run the work inside that thread's `wait`, and no other's.
  std::thread::id awaited_by = {};

  const Word* block(const Command& command) const;
  // `Args` is Launch, CopyArgs or FillArgs, by the command's kind. A Launch can have an empty grid
  // only if its command varies, and the backend must then skip it.
  template <class Args>
  const Args& args(const Command& command) const {
    return *reinterpret_cast<const Args*>(block(command));
  }
};

// One use of an op, as profiles and explanations show it.
struct OpCall {
  std::string name;    // the public one, such as "matmul"
  std::string shapes;  // its tensors' types and shapes
};

// What the commands from `first` on, up to the next Annotation, are part of. Either may be null.
struct Annotation {
  uint32_t first = 0;
  std::shared_ptr<const std::string> label = {};  // nested labels are joined by "/"
  std::shared_ptr<const OpCall> op = {};
};

// Immutable while a submission holds it.
struct Batch {
  std::vector<Command> commands;  // in recorded order
  std::vector<uint32_t> order;    // indices of `commands`, by level
  std::vector<Word> words;        // the argument blocks that never vary
  std::vector<Binding> bindings;
  std::vector<Range> ranges;
  // The submission that each Indirect command runs: a range of an indirect command buffer, with its
  // own barriers, whose commands are all dispatches that do not vary. This list is empty in any
  // batch that is given to Backend::prepare.
  std::vector<Submission> indirect;
  std::vector<Annotation> annotations;  // by rising `first`; a backend ignores them
  // For each command, how often its addresses have been rewritten since it was scheduled. It is
  // empty until the first such move, which keeps every hazard as it was.
  std::vector<uint32_t> revisions;
  uint32_t levels = 0;
  uint32_t dispatches = 0;  // including those inside Indirect commands
  uint32_t barriers = 0;    // likewise
  // Some command has Order flags, so the hazards alone do not give the whole order.
  bool has_order_flags = false;
  bool prints = false;    // some kernel has a `print`, perhaps inside an Indirect command
  bool shuffled = false;  // `order` mixes each level at random, to expose a missing barrier

  Annotation annotation_of(uint32_t command) const {
    const auto after = std::ranges::upper_bound(annotations, command, {}, &Annotation::first);
    return after == annotations.begin() ? Annotation{} : after[-1];
  }

  // A dispatch has one binding per array parameter, in slot order. A copy has its source and then
  // its destination, and a fill its destination. An Indirect command binds its batch's ranges.
  std::span<const Binding> bindings_of(const Command& command) const {
    const bool nested = command.kind == Command::Kind::Indirect;
    return {bindings.data() + command.first_binding,
            nested ? indirect[command.first_word].batch->ranges.size() : command.binding_count};
  }
};

inline const Word* Submission::block(const Command& command) const {
  return (command.varies ? values : batch->words).data() + command.first_word;
}

}  // namespace ferrule
