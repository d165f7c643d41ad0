#include "core/api/icb.h"

namespace ferrule {
namespace {

bool within(const Number& number, Wide low, Wide high) {
  return number.is_integer && low <= number.integer && number.integer <= high;
}

bool has_constants(const Batch& batch) {
  return std::ranges::any_of(batch.ranges, [](const Range& r) { return r.buffer->constants; });
}

// The argument blocks hold the addresses. Equal addresses mean the same memory, because `a` keeps
// its buffers alive, so that no other buffer can have taken their addresses.
bool same_work(const Recording& a, const Recording& b) {
  const auto same = [](Binding x, Binding y) { return x.range == y.range && x.writes == y.writes; };
  return a.names.empty() && b.names.empty() && a.words == b.words &&
         std::ranges::equal(a.bindings, b.bindings, same);
}

}  // namespace

IndirectCommandBuffer::IndirectCommandBuffer(std::shared_ptr<Device> device, const Number& size)
    : device_(std::move(device)) {
  device_->check_usable();
  if (!within(size, 1, kMaxCommands)) {
    fail(Errc::Dispatch, "an indirect command buffer's size is ", size, "; it must be 1 to ",
         kMaxCommands);
  }
  commands_.resize(size_t(size.integer));
}

void IndirectCommandBuffer::set(const Number& index, const Pipeline& pipeline,
                                std::optional<std::span<const Argument>> arguments,
                                const Grid& grid, std::span<const uint64_t> shared) {
  device_->check_usable();
  if (!within(index, 0, Wide(size()) - 1)) {
    fail(Errc::Dispatch, "command ", index, " is outside this indirect command buffer; the index ",
         "must be 0 to ", size() - 1);
  }
  auto entry = std::make_unique<Entry>(Entry{&pipeline, {}, grid, {shared.begin(), shared.end()}});
  if (arguments) {
    // The dispatch is recorded only to check it.
    Recorder(device_->workspace(), Barriers::Auto).dispatch(pipeline, *arguments, grid, shared);
    entry->arguments.emplace(*arguments);
  } else {
    check_pipeline(pipeline, device_->id());
    plan_launch(pipeline, device_->info().limits, grid, grid.extents);
    if (!shared.empty()) check_threadgroup_memory(pipeline, device_->info().limits, shared);
  }
  std::lock_guard lock(mutex_);
  commands_[size_t(index.integer)] = std::move(entry);
  built_.clear();
  built_commands_ = 0;
}

IndirectCommandBuffer::Key IndirectCommandBuffer::checked_range(const Number& start,
                                                                const Number& count) const {
  if (!within(start, 0, size()) || !within(count, 1, size() - start.integer)) {
    fail(Errc::Dispatch, "the range of ", count, " commands from ", start,
         " is not valid; it must ",
         "hold at least 1, and lie within this indirect command buffer's ", size());
  }
  return {size_t(start.integer), size_t(count.integer)};
}

IndirectCommandBuffer::Built& IndirectCommandBuffer::find(Key range) {
  if (const auto found = built_.find(range); found != built_.end()) return found->second;
  Built built;
  for (size_t index = range.first; index < range.first + range.second; ++index) {
    if (!commands_[index]) {
      fail(Errc::Dispatch, "command ", index, " of this indirect command buffer was never set; ",
           "set it, or leave it out of the range");
    }
    built.inherits |= !commands_[index]->arguments;
  }
  // There are O(size^2) possible ranges, so the cache is cleared to keep its memory O(size).
  if (built_commands_ > 8 * size()) {
    built_.clear();
    built_commands_ = 0;
  }
  built_commands_ += range.second;
  return built_[range] = built;
}

void IndirectCommandBuffer::record(Key range, const Inherited* inherited,
                                   Recorder& recorder) const {
  for (size_t index = range.first; index < range.first + range.second; ++index) {
    const auto& [pipeline, arguments, grid, shared] = *commands_[index];
    if (arguments) {
      recorder.dispatch(*pipeline, arguments->arguments(), grid, shared);
    } else if (inherited) {
      recorder.dispatch(*pipeline, inherited->slots.first(pipeline->signature.parameters.size()),
                        grid, shared.empty() ? inherited->shared : shared);
    } else {
      fail(Errc::Dispatch, "command ", index, " inherits its arguments, but inherit_arg_table is ",
           "False; pass True, or set the command with arguments of its own");
    }
  }
}

void IndirectCommandBuffer::execute(const Number& start, const Number& count,
                                    const Inherited* inherited, Recorder& into) {
  const Key range = checked_range(start, count);
  std::lock_guard lock(mutex_);
  Built& built = find(range);
  bool unchanged = true;
  if (!built.recording || built.inherits) {
    Recorder recorder(device_->workspace(), Barriers::Auto);
    record(range, inherited, recorder);
    // Constants get a new address each time, so this recording could never be reused.
    if (built.inherits && has_constants(recorder.recording())) {
      return into.append_in_order(recorder.recording());
    }
    auto now = recorder.take_to_keep();
    // If the inherited slots differ from last time, they may differ next time too, and preparing
    // the batch would be wasted. Its commands are then copied instead.
    unchanged = !built.recording || same_work(*built.recording, *now);
    if (!built.recording || !unchanged) {
      built.recording = std::move(now);
      built.prepared.reset();
    }
  }
  const Recording& recording = *built.recording;
  if (!unchanged || !recording.names.empty() || recording.commands.empty() ||
      into.mode() == Barriers::Always) {
    return into.append_in_order(recording);
  }
  if (!built.prepared) built.prepared = device_->prepare(built.recording, built.reuse);
  into.indirect({built.recording, *built.prepared, {}});
}

void IndirectCommandBuffer::optimize(const Number& start, const Number& count) {
  const Key range = checked_range(start, count);
  std::lock_guard lock(mutex_);
  Built& built = find(range);
  if (built.reuse == Reuse::OptimizedIndirect) return;
  built.reuse = Reuse::OptimizedIndirect;
  built.prepared.reset();
}

}  // namespace ferrule
