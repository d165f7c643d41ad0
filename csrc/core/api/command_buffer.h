// Work that is being recorded: batches, split where events are signalled or waited for.
#pragma once

#include "core/api/tape.h"

namespace ferrule {

// For one thread at a time. A refused call changes nothing, and dropping it submits nothing.
class CommandBuffer {
 public:
  CommandBuffer(std::shared_ptr<Device> device, std::optional<Barriers> mode);
  CommandBuffer(const CommandBuffer&) = delete;

  Device& device() const { return *device_; }
  Barriers mode() const { return mode_; }
  bool is_closed() const { return state_ > State::InScope; }
  size_t size() const;
  uint32_t barriers();
  // The batches so far, scheduled, for inspection. This copies the batch that is being recorded.
  std::vector<std::shared_ptr<const Recording>> batches();

  // For dispatches, copies and fills. Refuses unless the command buffer can take them now.
  Recorder& recorder() {
    if (state_ != State::Open) refuse();
    device_->check_usable();
    return recorder_;
  }
  // `values[n]` stands for the tape's Param `names[n]`.
  void execute(const Tape& tape, std::span<const std::string_view> names,
               std::span<const Expression> values);
  void signal_event(EventRef event, uint64_t value);
  void wait_event(EventRef event, uint64_t value);

  // Nests the commands that are recorded from now on in the label `name`, in a Binder's scope too.
  // Returns the label before, for `restore_label`, which does nothing once this is closed.
  std::shared_ptr<const std::string> enter_label(std::shared_ptr<const std::string> name);
  void restore_label(std::shared_ptr<const std::string> label);

  // With a gate, the work takes its place in the queue now and starts once the gate reaches 1.
  JobRef commit(Waiter& waiter, EventRef gate = nullptr);
  std::shared_ptr<Tape> capture();
  void abandon();

  // While a Binder's scope is open, only the Binder may record. Closing the scope removes its
  // commands unless `keep` is true.
  Recorder& open_scope(std::optional<Barriers> mode);
  void close_scope(bool keep);
  void check_scope() const {
    if (state_ != State::InScope) refuse();
    device_->check_usable();
  }

 private:
  enum class State : uint8_t { Open, InScope, Committed, Captured, Abandoned };

  [[noreturn]] void refuse() const;
  // Throws if the recording uses a Param, which has no value at `call`.
  void refuse_params(const char* call);
  // Makes a Work step of the commands recorded since the last event, if there are any.
  void seal();
  void add_event(Step::Kind kind, EventRef event, uint64_t value);
  std::vector<Step> close(State state);

  const std::shared_ptr<Device> device_;
  const Barriers mode_;
  OpenRanges::List open_ranges_;
  Recorder recorder_;
  Recorder::Mark scope_start_ = {};
  State state_ = State::Open;
  std::vector<Step> steps_;
  size_t sealed_commands_ = 0;
  uint32_t sealed_barriers_ = 0;
};

}  // namespace ferrule
