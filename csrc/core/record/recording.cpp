#include "core/record/recording.h"

#include <algorithm>
#include <cstring>

#include "core/base/process.h"
#include "core/record/marshal.h"

namespace ferrule {
namespace {

constexpr size_t kMaxSpares = 4;

}  // namespace

std::span<const Word> Recording::block(const Command& command) const {
  const size_t size = command.kind == Command::Kind::Dispatch ? command.pipeline->signature.words
                      : command.kind == Command::Kind::Copy   ? sizeof(CopyArgs) / sizeof(Word)
                                                              : sizeof(FillArgs) / sizeof(Word);
  return {(command.varies ? values : words).data() + command.first_word, size};
}

bool Recording::write_addresses(const Command& command, Word* block) const {
  const Binding* binding = bindings_of(command).data();
  bool changed = false;
  const auto write = [&](size_t word) {
    const Word address = ranges[(binding++)->range].address();
    changed |= std::exchange(block[word], address) != address;
  };
  if (command.kind == Command::Kind::Copy) {
    write(offsetof(CopyArgs, source) / sizeof(Word));
    write(offsetof(CopyArgs, destination) / sizeof(Word));
  } else if (command.kind == Command::Kind::Fill) {
    write(offsetof(FillArgs, destination) / sizeof(Word));
  } else {
    for (const Parameter& parameter : command.pipeline->signature.parameters) {
      if (parameter.is_array()) write(parameter.word);
    }
  }
  return changed;
}

bool Recording::refresh_addresses(const Command& command) {
  return write_addresses(command, (command.varies ? values : words).data() + command.first_word);
}

void Recording::revise(uint32_t command) {
  revisions.resize(commands.size());
  revisions[command] += refresh_addresses(commands[command]);
}

std::vector<Word> Recording::evaluate(const Expression::NumberForName& lookup,
                                      const Limits& limits) const {
  std::vector<Word> filled = values;
  for (const auto& [index, slot, value] : scalars) {
    const Command& command = commands[index];
    const Parameter& parameter = command.pipeline->signature.parameters[slot];
    filled[command.first_word + parameter.word] =
        encode_scalar(*command.pipeline, slot, value.evaluate(lookup), &value);
  }
  for (const auto& [index, grid] : grids) {
    Dim3 extents = grid.extents;
    for (size_t axis = 0; axis < 3; ++axis) {
      if (const Expression& extent = grid.params[axis]) {
        extents[axis] = to_extent(extent.evaluate(lookup), &extent);
      }
    }
    const Launch launch = plan_launch(*commands[index].pipeline, limits, grid, extents);
    std::memcpy(&filled[commands[index].first_word], &launch, sizeof launch);
  }
  return filled;
}

std::shared_ptr<Recording> RecordingPool::take() {
  std::unique_ptr<Recording> recording;
  std::unique_lock lock(mutex_);
  if (!spare_.empty()) {
    recording = std::move(spare_.back());
    spare_.pop_back();
  }
  lock.unlock();
  return {recording ? recording.release() : new Recording,
          [pool = shared_from_this()](Recording* ended) {
            if (!forked) pool->give_back(std::unique_ptr<Recording>(ended));
          }};
}

void RecordingPool::give_back(std::unique_ptr<Recording> ended) {
  // Do not keep large vectors if their last batch used only a small part of them.
  if (ended->words.capacity() > std::max<size_t>(8 * ended->words.size(), 1 << 15)) return;
  const auto emptied = [](auto& list) {
    list.clear();
    return std::move(list);
  };
  Recording fresh;
  fresh.commands = emptied(ended->commands);
  fresh.order = emptied(ended->order);
  fresh.words = emptied(ended->words);
  fresh.bindings = emptied(ended->bindings);
  fresh.ranges = emptied(ended->ranges);
  fresh.annotations = emptied(ended->annotations);
  *ended = std::move(fresh);
  std::lock_guard lock(mutex_);
  if (spare_.size() < kMaxSpares) spare_.push_back(std::move(ended));
  in_use_ = true;
  timer_->request();
}

bool RecordingPool::sweep() {
  std::unique_lock lock(mutex_);
  if (spare_.empty()) return false;
  if (std::exchange(in_use_, false)) {
    timer_->request();
    return false;
  }
  lock.unlock();
  clear();
  return true;
}

void RecordingPool::clear() {
  std::vector<std::unique_ptr<Recording>> freed_after_the_lock;
  std::lock_guard lock(mutex_);
  freed_after_the_lock.swap(spare_);
}

}  // namespace ferrule
