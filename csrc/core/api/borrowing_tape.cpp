#include "core/api/borrowing_tape.h"

namespace ferrule {
namespace {

// A buffer with the same addresses, which owns nothing.
BufferRef unowned(const Buffer& buffer) {
  const auto alias = std::make_shared<Buffer>();
  alias->memory = buffer.memory;
  alias->nbytes = buffer.nbytes;
  alias->device = buffer.device;
  return alias;
}

}  // namespace

void BorrowingTape::Operand::move(Recording& recording, const BufferRef& to) const {
  for (const uint32_t id : ranges) recording.ranges[id].buffer = to;
  for (const uint32_t index : commands) recording.revise(index);
}

BorrowingTape::BorrowingTape(Device& device, const Recording& recording,
                             std::span<const BufferRef> operands, const BufferRef& arena)
    : recording_(std::make_shared<Recording>(recording)), operands_(operands.size()) {
  std::unordered_map<const Buffer*, Operand*> operand_of{{arena.get(), &arena_}};
  for (size_t n = 0; n < operands.size(); ++n) {
    if (!operands[n]) continue;
    operands_[n] = {operands[n]->nbytes, operands[n]->read_only};
    operand_of[operands[n].get()] = &operands_[n];
    borrows_anew_ |= operands[n]->memory.handle != nullptr;
  }
  std::vector<Operand*> by_range(recording.ranges.size());
  for (uint32_t id = 0; id < by_range.size(); ++id) {
    BufferRef& buffer = recording_->ranges[id].buffer;
    const auto found = operand_of.find(buffer.get());
    if (found == operand_of.end()) continue;
    (by_range[id] = found->second)->ranges.push_back(id);
    buffer = unowned(*buffer);
  }
  for (uint32_t index = 0; index < recording.commands.size(); ++index) {
    for (const Binding binding : recording.bindings_of(recording.commands[index])) {
      Operand* const operand = by_range[binding.range];
      if (!operand || (!operand->commands.empty() && operand->commands.back() == index)) continue;
      operand->commands.push_back(index);
    }
  }
  recording_->revisions.resize(recording.commands.size());  // so that a move cannot fail halfway
  if (borrows_anew_) return;
  std::shared_ptr<Prepared> prepared = device.prepare(recording_, Reuse::Tape);
  if (prepared && prepared->follows_moves) prepared_ = std::move(prepared);
}

std::shared_ptr<Recording> BorrowingTape::editable() {
  if (borrows_anew_) return std::make_shared<Recording>(*recording_);
  if (recording_.use_count() > 1) recording_ = std::make_shared<Recording>(*recording_);
  // `use_count` orders nothing. Dropping a reference orders us after the last submission's reads.
  std::shared_ptr<Recording>(recording_).reset();
  return recording_;
}

void BorrowingTape::replay(Guest& guest, std::span<const Shared> places, const BufferRef& arena,
                           Waiter& waiter) {
  std::unique_lock lock(mutex_);
  std::shared_ptr<Recording> edited;
  const auto move = [&](const Operand& operand, const BufferRef& to) {
    if (!edited) edited = editable();
    operand.move(*edited, to);
  };
  for (size_t n = 0; n < operands_.size(); ++n) {
    Operand& operand = operands_[n];
    if (operand.ranges.empty() || operand.place == places[n]) continue;
    move(operand, guest.borrow(places[n], operand.nbytes, operand.read_only));
    if (!borrows_anew_) operand.place = places[n];
  }
  if (!arena_.ranges.empty() && last_arena_.lock() != arena) {
    move(arena_, unowned(*arena));
    if (!borrows_anew_) last_arena_ = arena;
  }
  Step step{.work = {edited ? std::move(edited) : recording_, prepared_, {}}, .memory = arena};
  lock.unlock();
  guest.run(std::move(step), waiter);
}

}  // namespace ferrule
