#include "core/api/command_buffer.h"

namespace ferrule {
namespace {

Workspace& usable_workspace(Device& device) {
  device.check_usable();
  return device.workspace();
}

}  // namespace

CommandBuffer::CommandBuffer(std::shared_ptr<Device> device, std::optional<Barriers> mode)
    : device_(std::move(device)),
      mode_(mode.value_or(device_->default_barriers())),
      open_ranges_(usable_workspace(*device_).open_ranges),
      recorder_(device_->workspace(), mode_, &open_ranges_) {
  if (mode_ == Barriers::Explicit) {
    fail(Errc::Dispatch,
         "barriers=\"explicit\" is for a Binder scope only; use \"auto\" or "
         "\"always\" here, and cb.binder(barriers=\"explicit\") inside");
  }
}

void CommandBuffer::refuse() const {
  refuse_if_forked();
  if (state_ == State::InScope) {
    fail(Errc::State, "a Binder scope is open on this command buffer; leave its with block first");
  }
  const char* how = state_ == State::Committed  ? "committed"
                    : state_ == State::Captured ? "captured"
                                                : "abandoned";
  fail(Errc::State, "this command buffer was already ", how, "; make a new one");
}

size_t CommandBuffer::size() const {
  return sealed_commands_ + (is_closed() ? 0 : recorder_.recording().commands.size());
}

uint32_t CommandBuffer::barriers() {
  if (is_closed()) refuse();
  refuse_if_forked();
  return sealed_barriers_ + recorder_.barriers();
}

std::vector<std::shared_ptr<const Recording>> CommandBuffer::batches() {
  Recorder copy(device_->workspace(), Barriers::Auto);
  copy.append(recorder().recording(), {});
  std::vector<std::shared_ptr<const Recording>> all;
  for (const Step& step : steps_) {
    if (!step.work.batch) continue;
    all.push_back(
        flatten(device_->workspace(), std::static_pointer_cast<const Recording>(step.work.batch)));
  }
  all.push_back(copy.take());
  return all;
}

void CommandBuffer::execute(const Tape& tape, std::span<const std::string_view> names,
                            std::span<const Expression> values) {
  Recorder& to = recorder();
  if (&tape.device() != device_.get()) {
    fail(Errc::Bind, "the tape belongs to another device; capture one on this device");
  }
  const auto recording = tape.recording();
  const auto place_of = recording->names.match(names);
  const auto lookup = [&](const std::string& name) { return values[place_of(name)]; };
  to.append(*recording, {.param = lookup});
}

std::shared_ptr<const std::string> CommandBuffer::enter_label(
    std::shared_ptr<const std::string> name) {
  if (forked || is_closed()) refuse();
  auto outer = recorder_.label();
  recorder_.set_label(nest(outer, std::move(name)));
  return outer;
}

void CommandBuffer::restore_label(std::shared_ptr<const std::string> label) {
  if (!forked && !is_closed()) recorder_.set_label(std::move(label));
}

void CommandBuffer::refuse_params(const char* call) {
  const auto& names = recorder().recording().names;
  if (names.empty()) return;
  fail(Errc::Bind, "this command buffer uses Param '", *names.begin(), "', which has no value at ",
       call, "; capture() it and pass the value to replay(), or to execute() on another");
}

void CommandBuffer::seal() {
  if (recorder_.recording().commands.empty()) return;
  Step& step = steps_.emplace_back();
  step.work.batch = recorder_.take();
  step.commands = step.work.batch->commands.size();
  sealed_commands_ += step.commands;
  sealed_barriers_ += step.work.batch->barriers;
  for (const Range& range : step.work.batch->ranges) {
    if (range.buffer->constants) step.staged_bytes += range.nbytes;
  }
}

void CommandBuffer::add_event(Step::Kind kind, EventRef event, uint64_t value) {
  refuse_params("an event, and events cannot be captured");
  seal();
  recorder_.restart();
  steps_.push_back({.kind = kind, .event = std::move(event), .value = value});
}

void CommandBuffer::signal_event(EventRef event, uint64_t value) {
  add_event(Step::Kind::Signal, std::move(event), value);
}

void CommandBuffer::wait_event(EventRef event, uint64_t value) {
  add_event(Step::Kind::Wait, std::move(event), value);
}

std::vector<Step> CommandBuffer::close(State state) {
  open_ranges_.clear();
  state_ = state;
  recorder_.discard();
  return std::exchange(steps_, {});
}

JobRef CommandBuffer::commit(Waiter& waiter, EventRef gate) {
  refuse_params("commit");
  const auto is_wait = [](const Step& step) { return step.kind == Step::Kind::Wait; };
  device_->make_room(waiter, gate || std::ranges::any_of(steps_, is_wait));
  // Check again: another thread may have used this command buffer while `make_room` waited.
  refuse_params("commit");
  seal();
  std::vector<Step> steps = close(State::Committed);
  if (gate) steps.insert(steps.begin(), {.kind = Step::Kind::Gate, .event = gate, .value = 1});
  if (steps.empty()) steps.emplace_back();
  return device_->submit(steps, waiter);
}

std::shared_ptr<Tape> CommandBuffer::capture() {
  Recorder& from = recorder();
  if (!steps_.empty()) {
    fail(Errc::State,
         "this command buffer signals or waits for an event, and events cannot be "
         "captured; capture the work alone, and execute() it between the events");
  }
  // Flattening throws if it exceeds kMaxCommands, so it comes before any state changes.
  Recorder flat(device_->workspace(), Barriers::Auto);
  const bool nested = !from.recording().indirect.empty();
  if (nested) flat.append(from.recording(), {});
  auto recording = (nested ? flat : from).take_to_keep();
  close(State::Captured);
  return std::make_shared<Tape>(device_, std::move(recording));
}

void CommandBuffer::abandon() {
  if (forked || is_closed()) refuse();
  close(State::Abandoned);
}

Recorder& CommandBuffer::open_scope(std::optional<Barriers> mode) {
  scope_start_ = recorder().mark();
  recorder_.set_mode(mode.value_or(mode_));
  state_ = State::InScope;
  return recorder_;
}

void CommandBuffer::close_scope(bool keep) {
  if (forked || state_ != State::InScope) return;
  if (!keep) recorder_.roll_back(scope_start_);
  recorder_.set_mode(mode_);
  state_ = State::Open;
}

}  // namespace ferrule
