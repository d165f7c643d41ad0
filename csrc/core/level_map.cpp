#include "core/level_map.h"

namespace ferrule {
namespace {

uint32_t scramble(uint64_t x) {
  x = (x ^ x >> 16) * 0x9E3779B97F4A7C15;
  return uint32_t((x ^ x >> 32) * 0x9E3779B97F4A7C15 >> 32);
}

}  // namespace

void LevelMap::add(uint64_t begin, uint64_t end) {
  if (nodes_.empty()) nodes_.push_back({});
  root_ = cut(root_, begin, {});
  root_ = cut(root_, end, {});
  raise(begin, end, {.covered = true});
}

void LevelMap::raise(uint64_t begin, uint64_t end, const Levels& levels) {
  raise(root_, kEverything, {begin, end}, levels);
}

Levels LevelMap::highest(uint64_t begin, uint64_t end) const {
  return highest(root_, kEverything, {start_of(begin), end}, {});
}

// Starts a node at `address` with the levels that those bytes have, which are `before` unless a
// node in this subtree holds them. Returns the subtree's new root.
uint32_t LevelMap::cut(uint32_t node, uint64_t address, Levels before) {
  if (node == 0) {
    nodes_.push_back({address, scramble(nodes_.size()), {0, 0}, before, {}, before});
    return uint32_t(nodes_.size() - 1);
  }
  if (nodes_[node].begin == address) return node;
  for (uint32_t child : nodes_[node].child) raise_all(child, nodes_[node].pending);
  nodes_[node].pending = {};

  const bool side = address > nodes_[node].begin;
  const uint32_t child = cut(nodes_[node].child[side], address, side ? nodes_[node].own : before);
  const bool rotates = nodes_[child].priority > nodes_[node].priority;
  nodes_[node].child[side] = rotates ? nodes_[child].child[!side] : child;
  measure(node);
  if (!rotates) return node;
  nodes_[child].child[!side] = node;
  measure(child);
  return child;
}

void LevelMap::measure(uint32_t node) {
  Node& self = nodes_[node];
  self.peak = self.own;
  for (uint32_t child : self.child) self.peak.raise(nodes_[child].peak);
}

void LevelMap::raise_all(uint32_t node, const Levels& levels) {
  if (node == 0) return;
  nodes_[node].own.raise(levels);
  nodes_[node].pending.raise(levels);
  nodes_[node].peak.raise(levels);
}

void LevelMap::raise(uint32_t node, Window subtree, Window range, const Levels& levels) {
  if (node == 0 || !range.meets(subtree)) return;
  if (range.holds(subtree)) return raise_all(node, levels);
  Node& self = nodes_[node];
  if (range.holds({self.begin, self.begin + 1})) self.own.raise(levels);
  raise(self.child[0], {subtree.begin, self.begin}, range, levels);
  raise(self.child[1], {self.begin + 1, subtree.end}, range, levels);
  self.peak.raise(self.own);
  for (uint32_t child : self.child) self.peak.raise(nodes_[child].peak);
}

// `above` is what the node's ancestors have pending.
Levels LevelMap::highest(uint32_t node, Window subtree, Window range, Levels above) const {
  if (node == 0 || !range.meets(subtree)) return {};
  const Node& self = nodes_[node];
  Levels found = above;
  if (range.holds(subtree)) {
    found.raise(self.peak);
    return found;
  }
  found.raise(self.own);
  if (!range.holds({self.begin, self.begin + 1})) found = {};
  above.raise(self.pending);
  found.raise(highest(self.child[0], {subtree.begin, self.begin}, range, above));
  found.raise(highest(self.child[1], {self.begin + 1, subtree.end}, range, above));
  return found;
}

uint64_t LevelMap::start_of(uint64_t address) const {
  uint64_t start = address;
  for (uint32_t node = root_; node != 0;) {
    const bool holds = nodes_[node].begin <= address;
    if (holds) start = nodes_[node].begin;
    node = nodes_[node].child[holds];
  }
  return start;
}

}  // namespace ferrule
