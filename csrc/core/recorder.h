// Turns calls into commands. Each call either adds its commands whole, or throws and adds nothing.
#pragma once

#include "core/range_index.h"
#include "core/recording.h"
#include "core/scheduler.h"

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
  Arena arena{pool};
  std::shared_ptr<RecordingPool> recordings = std::make_shared<RecordingPool>();
  uint64_t shuffle_seed = 0;
};

// For one thread at a time, except for `binds`.
class Recorder {
 public:
  // What `append` changes on the way.
  struct Mapping {
    Expression::Lookup param = {};
    std::function<Span(const Span&)> span = {};
  };
  struct Mark {
    size_t commands, words, values, bindings, ranges, indirect, scalars, grids, names;
  };

  Recorder(Workspace& workspace, Barriers mode);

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
  // Forgets what was added since, unless it was scheduled.
  void roll_back(const Mark& mark);

  // Valid until `take`. Its commands have no levels yet.
  const Recording& recording() const { return *recording_; }
  // `provisional` leaves the commands unscheduled, so that they may still be rolled back.
  uint32_t barriers(bool provisional);
  // Schedules what was recorded. Afterwards only `restart` and `binds` may be called.
  std::shared_ptr<const Recording> take();
  void restart();
  void discard();
  // Whether a command uses any of these bytes. Any thread may ask.
  bool binds(const Span& span) const;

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
  void add_name(const std::string& name);
  void add_names(const Expression& expression);
  void append_command(const Recording& source, uint32_t index, const Mapping& mapping);
  void append_levels(const Recording& source, const Mapping& mapping);
  template <class Add>
  void atomically(Add add);

  Workspace& workspace_;
  std::shared_ptr<Recording> recording_;
  mutable std::mutex ranges_mutex_;  // held to change which ranges there are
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
