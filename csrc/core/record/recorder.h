// Turns calls into commands. Each call either adds its commands whole, or throws and adds nothing.
#pragma once

#include "core/record/open_ranges.h"
#include "core/record/order_flags.h"
#include "core/record/range_index.h"
#include "core/record/recording.h"
#include "core/schedule/scheduler.h"

namespace ferrule {

inline constexpr size_t kMaxCommands = 1 << 22;

// What the recorders of one device share.
struct Workspace {
  uint64_t device;
  Limits limits;
  std::shared_ptr<Pool> pool;
  std::shared_ptr<RecordingPool> recordings;
  Arena arena{pool};
  OpenRanges open_ranges = {};
  uint64_t shuffle_seed = 0;
};

// For one thread at a time.
class Recorder {
 public:
  // How `append` changes the commands that it copies.
  struct Mapping {
    Expression::ExpressionForName param = {};  // replaces each Param. If empty, Params are kept
    // The source comes from Rebinding::finish, so the addresses in its argument blocks are stale.
    bool rebound = false;

    Expression apply(const Expression& old) const { return param ? old.substitute(param) : old; }
  };
  // A point to roll back to: the length of each list that recording appends to.
  struct Mark {
    size_t commands, words, values, bindings, ranges, indirect, scalars, grids, names, open_ranges;
  };

  // Each span that a command uses is added to `open_ranges`, unless that is null.
  Recorder(Workspace& workspace, Barriers mode, OpenRanges::List* open_ranges = nullptr);

  // `shared` sizes the kernel's dynamic shared arrays.
  void dispatch(const Pipeline& pipeline, std::span<const Argument> arguments, const Grid& grid,
                std::span<const uint64_t> shared);
  // These two take contiguous views. A strided view needs a kernel, of Origin::Copy, which the
  // caller finds once `check_copy` or `check_fill` has passed.
  void copy(const View& source, const View& destination);
  void fill(const View& destination, const Number& value);
  void check_copy(const View& source, const View& destination) const;
  // Returns the bits of one element.
  Word check_fill(const View& destination, const Number& value) const;
  // Dispatches such a kernel on (source, destination), through a temporary buffer if they overlap.
  void copy(const Pipeline& kernel, const View& source, const View& destination, const Grid& grid);
  // Adds a prepared range of an indirect command buffer as one command.
  void indirect(Submission range);
  // Copies the commands of `source`, with their barriers. An Indirect command is replaced by the
  // commands inside it.
  void append(const Recording& source, const Mapping& mapping);
  // Copies commands that must behave as if run in order, even inside an explicit scope.
  void append_in_order(const Recording& source);

  // Calls `add()` to record the commands of one op: all of them or, if it throws, none.
  template <class Add>
  void record_op(std::shared_ptr<const OpCall> op, Add add) {
    annotated(label(), std::move(op), [&] { atomically(add); });
  }
  // The label of the commands that are recorded from now on, or null.
  const std::shared_ptr<const std::string>& label() const { return annotation_.label; }
  void set_label(std::shared_ptr<const std::string> label) { annotate(std::move(label), nullptr); }

  Barriers mode() const { return mode_; }
  // Starts a Binder's scope, or goes back to the command buffer's own mode.
  void set_mode(Barriers mode);
  // Puts a barrier before the next command of this scope.
  void add_barrier() { order_.add_barrier(); }

  Mark mark() const;
  // Removes all that was recorded after `mark` was taken.
  void roll_back(const Mark& mark);

  // Valid until `take`. Its commands have no levels yet.
  const Recording& recording() const { return *recording_; }
  // How many barriers the commands so far need.
  uint32_t barriers();
  // Schedules what was recorded. Afterwards only `restart` and `discard` may be called.
  std::shared_ptr<const Recording> take();
  // Like `take`, for a recording that may live long, and so must hold no more memory than it uses.
  std::shared_ptr<const Recording> take_to_keep();
  void restart();
  void discard();

 private:
  struct CommandCopy;
  // A dispatch's grid after its Params have been substituted.
  enum class GridState : uint8_t { Fixed, Empty, Varies };

  void check_owner(const View& view, const char* role, bool writes) const;
  void copy_bytes(const Span& source, const Span& destination);
  // Records a copy of the whole bounding range of `source` to a new buffer, and returns that.
  Span set_aside(const Span& source);
  void add(Command::Kind kind, const Pipeline* pipeline, bool varies, std::span<const Word> block,
           std::span<const Use> uses);
  void push(Command command, std::span<const Use> uses);
  uint32_t add_range(const Use& use);
  void add_names(const Expression& expression);
  void append_command(const Recording& source, uint32_t index, const Mapping& mapping);
  void substitute_scalars(CommandCopy& copy, const Mapping& mapping);
  GridState replan_grid(CommandCopy& copy, const Mapping& mapping);
  void append_tracked(const Recording& source, const Mapping& mapping);
  // Calls `add()`, and rolls back what it recorded if it throws.
  template <class Add>
  void atomically(Add add) {
    const Mark before = mark();
    const OrderFlags order_before = order_;
    try {
      add();
    } catch (...) {
      roll_back(before);
      order_ = order_before;
      throw;
    }
  }
  // Makes the commands that are recorded from now on part of this label and this op.
  void annotate(std::shared_ptr<const std::string> label, std::shared_ptr<const OpCall> op);
  // Like `annotate`, for only the commands that `add()` records.
  template <class Add>
  void annotated(std::shared_ptr<const std::string> label, std::shared_ptr<const OpCall> op,
                 Add add) {
    Annotation outer = annotation_;
    annotate(std::move(label), std::move(op));
    try {
      add();
    } catch (...) {
      annotate(std::move(outer.label), std::move(outer.op));
      throw;
    }
    annotate(std::move(outer.label), std::move(outer.op));
  }

  Workspace& workspace_;
  OpenRanges::List* const open_ranges_;
  std::shared_ptr<Recording> recording_;
  RangeIndex index_;
  Scheduler scheduler_;
  size_t taken_commands_ = 0;  // in earlier recordings, which count towards kMaxCommands too
  Barriers mode_;
  OrderFlags order_;
  Annotation annotation_;  // of the next command
};

// The label `inner`, nested in `outer`. Either may be null.
std::shared_ptr<const std::string> nest(const std::shared_ptr<const std::string>& outer,
                                        std::shared_ptr<const std::string> inner);

// The same work, with each Indirect command replaced by the commands inside it.
std::shared_ptr<const Recording> flatten(Workspace& workspace,
                                         std::shared_ptr<const Recording> recording);

}  // namespace ferrule
