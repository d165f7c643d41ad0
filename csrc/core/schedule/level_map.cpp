#include "core/schedule/level_map.h"

namespace ferrule {

void LevelMap::raise(uint64_t begin, uint64_t end, Levels levels) {
  if (!root_ || root_->crowded()) {
    auto above = std::make_unique<Node>();
    above->runs[0].parts = std::move(root_);
    above->runs[0].measure();
    root_ = std::move(above);
  }
  root_->raise(begin, end, UINT64_MAX, levels);
}

Levels LevelMap::highest(uint64_t begin, uint64_t end) const {
  return root_ ? root_->highest(begin, end, UINT64_MAX) : Levels{};
}

void LevelMap::Node::raise(uint64_t begin, uint64_t end, uint64_t limit, Levels levels) {
  for (const uint64_t edge : {begin, end}) {
    if (edge <= runs[0].begin || edge >= limit) continue;
    const uint32_t at = holder(edge);
    const Run& run = runs[at];
    if (run.begin != edge && (!run.parts || run.parts->crowded())) split(at, edge);
  }
  for (uint32_t at = holder(begin); at < count && runs[at].begin < end; ++at) {
    Run& run = runs[at];
    run.peak.raise(levels);
    if (begin <= run.begin && end_of(at, limit) <= end) {
      run.floor.raise(levels);
    } else {
      run.parts->raise(begin, end, end_of(at, limit), levels);
    }
  }
}

Levels LevelMap::Node::highest(uint64_t begin, uint64_t end, uint64_t limit) const {
  Levels found;
  for (uint32_t at = holder(begin); at < count && runs[at].begin < end; ++at) {
    const Run& run = runs[at];
    if (!run.parts || (begin <= run.begin && end_of(at, limit) <= end)) {
      found.raise(run.peak);
    } else {
      found.raise(run.floor);
      found.raise(run.parts->highest(begin, end, end_of(at, limit)));
    }
  }
  return found;
}

// The index of the run that contains `address`, or 0 if all runs come after it. A linear count
// loads all of the node's cache lines in parallel, where a binary search would miss them in turn.
uint32_t LevelMap::Node::holder(uint64_t address) const {
  if (address <= runs[0].begin) return 0;
  uint32_t at = 0;
  for (const Run& run : std::span(runs + 1, count - 1)) at += run.begin <= address;
  return at;
}

uint64_t LevelMap::Node::end_of(uint32_t at, uint64_t limit) const {
  return at + 1 < count ? runs[at + 1].begin : limit;
}

// Splits run `at` in two: at `address` in a leaf, and otherwise in the middle of its child node.
void LevelMap::Node::split(uint32_t at, uint64_t address) {
  Run& first = runs[at];
  Run second{address, first.floor, first.peak, nullptr};
  if (Node* parts = first.parts.get()) {
    const uint32_t kept = parts->count / 2;
    second.parts = std::make_unique<Node>();
    std::move(parts->runs + kept, parts->runs + parts->count, second.parts->runs);
    second.parts->count = parts->count - kept;
    second.begin = second.parts->runs[0].begin;
    parts->count = kept;
    first.measure();
    second.measure();
  }
  std::move_backward(runs + at + 1, runs + count, runs + count + 1);
  runs[at + 1] = std::move(second);
  ++count;
}

void LevelMap::Run::measure() {
  peak = floor;
  if (!parts) return;
  for (const Run& part : std::span(parts->runs, parts->count)) peak.raise(part.peak);
}

}  // namespace ferrule
