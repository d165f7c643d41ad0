// Turns calls into commands. Each call either adds its commands whole, or throws and adds nothing.
#pragma once

#include "core/record/open_ranges.h"
#include "core/record/range_index.h"
#include "core/record/recording.h"
#include "core/schedule/scheduler.h"

namespace ferrule {

inline constexpr size_t kMaxCommands = 1 << 22;

enum class Barriers : uint8_t {
  Auto,      // the fewest that the ranges allow
  Always,    // recorded order, with one between all commands
  Explicit,  // the user's own, inside a scope that is ordered as a whole
};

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
  // What `append` changes on the way.
  struct Mapping {
    Expression::Lookup param = {};
    bool moved = false;  // the ranges are a Rebinding's, so addresses are taken from them
  };
  struct Mark {
    size_t commands, words, values, bindings, ranges, indirect, scalars, grids, names, bound;
  };

  // Each span that a command uses is added to `bound`, unless that is null.
  Recorder(Workspace& workspace, Barriers mode, OpenRanges::List* bound = nullptr);

  // `shared` sizes the kernel's dynamic shared arrays.
  void dispatch(const Pipeline& pipeline, std::span<const Argument> arguments, const Grid& grid,
                std::span<const uint64_t> shared);
  void copy(const View& source, const View& destination);
  void fill(const View& destination, const Number& value);
  // Adds a prepared range of an indirect command buffer as one command.
  void indirect(Submission range);
  // Adds the commands of `source` one by one, those inside its Indirect commands too.
  void append(const Recording& source, const Mapping& mapping);
  // The same for commands that must behave as if run in order, whatever the mode.
  void append_in_order(const Recording& source);

  Barriers mode() const { return mode_; }
  // Starts a scope, or goes back to the command buffer's own mode.
  void set_mode(Barriers mode);
  // Puts a barrier before the next command of this scope.
  void fence() { next_order_ |= Command::kFenced; }

  Mark mark() const;
  // Forgets what was added since.
  void roll_back(const Mark& mark);

  // Valid until `take`. Its commands have no levels yet.
  const Recording& recording() const { return *recording_; }
  uint32_t barriers();
  // Schedules what was recorded. Afterwards only `restart` and `discard` may be called.
  std::shared_ptr<const Recording> take();
  // The same for a recording that may live long, and so must hold no more memory than it uses.
  std::shared_ptr<const Recording> take_to_keep();
  void restart();
  void discard();

 private:
  void check_owner(const View& view, const char* role, bool writes) const;
  void fence_if_manual() {
    if (usual_order_ & Command::kManual && !(next_order_ & Command::kOpens)) fence();
  }
  void copy_bytes(const Span& source, const Span& destination);
  void add(Command::Kind kind, const Pipeline* pipeline, bool varies, std::span<const Word> block,
           std::span<const Use> uses);
  void push(Command command, std::span<const Use> uses);
  uint32_t add_range(const Use& use);
  void add_names(const Expression& expression);
  void append_command(const Recording& source, uint32_t index, const Mapping& mapping);
  void append_tracked(const Recording& source, const Mapping& mapping);
  template <class Add>
  void atomically(Add add);

  Workspace& workspace_;
  OpenRanges::List* const bound_;
  std::shared_ptr<Recording> recording_;
  RangeIndex index_;
  Scheduler scheduler_;
  size_t taken_commands_ = 0;
  Barriers mode_;
  uint8_t usual_order_, next_order_;  // Command::Order
};

// The same commands, with none of them Indirect.
std::shared_ptr<const Recording> flatten(Workspace& workspace,
                                         std::shared_ptr<const Recording> recording);

}  // namespace ferrule
