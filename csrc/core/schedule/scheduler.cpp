#include "core/schedule/scheduler.h"

#include <numeric>
#include <random>

namespace ferrule {

void Scheduler::add_range(const Range& range) {
  const uint32_t id = uint32_t(ranges_.size());
  const uint64_t begin = range.begin(), end = range.end();
  ranges_.push_back({begin, end, {}});
  if (begin == end || range.buffer->constants) return;

  auto next = regions_.upper_bound(begin);
  if (next == regions_.end() || next->second.begin >= end) {
    regions_.emplace_hint(next, end, Region{begin, id});
    return;
  }
  ranges_[id].overlaps = true;
  // Merge the regions that this range overlaps, and move their ranges' levels into `map_`.
  Region joined{std::min(begin, next->second.begin), id};
  uint64_t joined_end = end;
  for (; next != regions_.end() && next->second.begin < end; next = regions_.erase(next)) {
    joined_end = std::max(end, next->first);
    RangeState& other = ranges_[next->second.range];
    if (!other.overlaps) map_.raise(other.begin, other.end, other.levels);
    other.overlaps = true;
  }
  regions_.emplace_hint(next, joined_end, joined);
}

inline uint32_t Scheduler::earliest(const Batch& batch, const Command& command) const {
  uint32_t level = floor_;
  for (const auto [id, writes] : batch.bindings_of(command)) {
    const RangeState& range = ranges_[id];
    const Levels levels = range.overlaps ? map_.highest(range.begin, range.end) : range.levels;
    level = std::max(level, writes ? levels.to_write : levels.to_read);
  }
  return level;
}

inline void Scheduler::mark(const Batch& batch, const Command& command, uint32_t level) {
  for (const auto [id, writes] : batch.bindings_of(command)) {
    RangeState& range = ranges_[id];
    if (range.overlaps) {
      map_.raise(range.begin, range.end, {writes ? level + 1 : 0, level + 1});
    } else if (range.begin != range.end) {
      range.levels.to_write = std::max(range.levels.to_write, level + 1);
      if (writes) range.levels.to_read = level + 1;
    }
  }
}

inline void Scheduler::count(Batch& batch, const Command& command) {
  batch.has_order_flags |= command.order != 0;
  if (command.pipeline) {
    batch.dispatches += command.pipeline->signature.origin != Origin::Copy;
    batch.prints |= !command.pipeline->signature.formats.empty();
  } else if (command.kind == Command::Kind::Indirect) {
    const Batch& inner = *batch.indirect[command.first_word].batch;
    batch.prints |= inner.prints;
    batch.dispatches += inner.dispatches;
    inner_barriers_ += inner.barriers;
  }
}

void Scheduler::add_to_scope(const Batch& batch, Command& command) {
  if (!scope_) {
    scope_.emplace(ExplicitScope{seen_});
  } else if (command.order & Command::kBarrierBefore) {
    scope_->floor = scope_->top + 1;
  }
  ExplicitScope& scope = *scope_;
  scope.start = std::max(scope.start, earliest(batch, command));
  uint32_t level = scope.floor;
  if (command.order & Command::kTracked) {
    for (const auto [id, writes] : batch.bindings_of(command)) {
      const RangeState& range = ranges_[id];
      if (range.begin == range.end) continue;
      const Levels levels = scope.tracked.highest(range.begin, range.end);
      level = std::max(level, writes ? levels.to_write : levels.to_read);
    }
    for (const auto [id, writes] : batch.bindings_of(command)) {
      const RangeState& range = ranges_[id];
      if (range.begin == range.end) continue;
      scope.tracked.raise(range.begin, range.end, {writes ? level + 1 : 0, level + 1});
    }
  }
  command.level = level;
  scope.top = std::max(scope.top, level);
}

void Scheduler::close_scope(Batch& batch) {
  const uint32_t last = scope_->start + scope_->top;
  for (size_t index = scope_->first; index < seen_; ++index) {
    batch.commands[index].level += scope_->start;
    // Marked at the scope's last level, so a later command that conflicts waits for the whole
    // scope.
    mark(batch, batch.commands[index], last);
  }
  batch.levels = std::max(batch.levels, last + 1);
  scope_.reset();
}

void Scheduler::advance(Batch& batch) {
  while (ranges_.size() < batch.ranges.size()) add_range(batch.ranges[ranges_.size()]);
  for (; seen_ < batch.commands.size(); ++seen_) {
    Command& command = batch.commands[seen_];
    count(batch, command);
    const bool is_explicit = command.order & Command::kExplicit;
    if (scope_ && (!is_explicit || command.order & Command::kOpensScope)) close_scope(batch);
    if (command.order & Command::kBarrierBefore && !scope_) floor_ = batch.levels;
    if (is_explicit) {
      add_to_scope(batch, command);
      continue;
    }
    command.level = earliest(batch, command);
    batch.levels = std::max(batch.levels, command.level + 1);
    mark(batch, command, command.level);
  }
  const uint32_t levels = std::max(batch.levels, scope_ ? scope_->start + scope_->top + 1 : 0);
  batch.barriers = (levels ? levels - 1 : 0) + inner_barriers_;
}

void Scheduler::finish(Batch& batch, uint64_t shuffle_seed) {
  advance(batch);
  if (scope_) close_scope(batch);
  batch.order.resize(batch.commands.size());
  if (!shuffle_seed && std::ranges::is_sorted(batch.commands, {}, &Command::level)) {
    return std::iota(batch.order.begin(), batch.order.end(), 0);
  }
  // A counting sort by level.
  std::vector<uint32_t> next(batch.levels + 1);
  for (const Command& command : batch.commands) ++next[command.level + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (uint32_t index = 0; index < batch.commands.size(); ++index) {
    batch.order[next[batch.commands[index].level]++] = index;
  }
  if (!shuffle_seed) return;
  batch.shuffled = true;
  std::mt19937_64 random(shuffle_seed + batch.commands.size());
  for (uint32_t level = 0, begin = 0; level < batch.levels; begin = next[level++]) {
    std::shuffle(batch.order.begin() + begin, batch.order.begin() + next[level], random);
  }
}

}  // namespace ferrule
