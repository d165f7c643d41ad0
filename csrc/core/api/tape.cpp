#include "core/api/tape.h"

namespace ferrule {

Tape::Tape(std::shared_ptr<Device> device, std::shared_ptr<const Recording> recording)
    : device_(std::move(device)), state_{std::move(recording)} {}

std::shared_ptr<const Recording> Tape::recording() const {
  refuse_if_forked();
  std::lock_guard lock(mutex_);
  return settled_state().recording;
}

JobRef Tape::replay(std::span<const std::string_view> names, std::span<const Number> values,
                    Waiter& waiter) {
  device_->check_usable();
  std::unique_lock lock(mutex_);
  State state = settled_state();
  lock.unlock();

  const auto place_of = state.recording->names.match(names);
  const auto lookup = [&](const std::string& name) { return values[place_of(name)]; };
  std::vector<Word> filled = state.recording->evaluate(std::cref(lookup), device_->info().limits);
  if (!state.prepared) {
    waiter.unlocked([&] { state.prepared = device_->prepare(state.recording, Reuse::Tape); });
    std::lock_guard relock(mutex_);
    if (state_.recording == state.recording) state_.prepared = state.prepared;
  }
  device_->make_room(waiter);
  const size_t staged_bytes = filled.size() * sizeof(Word);
  Step step{.work = {std::move(state.recording), std::move(*state.prepared), std::move(filled)},
            .staged_bytes = staged_bytes};
  return device_->submit({&step, 1}, waiter);
}

void Tape::rebind(std::span<const Move> moves) {
  device_->check_usable();
  std::lock_guard lock(mutex_);
  // `rebinding_` is kept if `apply` throws, so that repeated refusals do not each copy the tape.
  if (!rebinding_) rebinding_ = std::make_unique<Rebinding>(*state_.recording, device_->id());
  rebinding_->apply(moves);
  // What was prepared for the old addresses would keep their memory alive.
  state_.recording = nullptr;
  if (state_.prepared && !(*state_.prepared && (*state_.prepared)->follows_moves)) state_ = {};
}

const Tape::State& Tape::settled_state() const {
  if (!state_.recording && rebinding_->keeps_hazards()) {
    state_.recording = rebinding_->take_revised();
  } else if (!state_.recording) {
    Recorder recorder(device_->workspace(), Barriers::Auto);
    recorder.append(rebinding_->finish(), {.rebound = true});
    state_ = {recorder.take_to_keep()};
  }
  rebinding_.reset();
  return state_;
}

}  // namespace ferrule
