// Two levels for every byte of the address space, raised and read a range at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace ferrule {

// The lowest level at which a later command may use some bytes.
struct Levels {
  uint32_t to_read = 0;   // above the last writer
  uint32_t to_write = 0;  // above the last user of any kind
  bool covered = false;   // some range in the map holds these bytes, used yet or not

  void raise(const Levels& other) {
    to_read = std::max(to_read, other.to_read);
    to_write = std::max(to_write, other.to_write);
    covered |= other.covered;
  }
};

// Every call takes O(log n), however many earlier ranges it spans: a thousand reads of a whole
// buffer after a thousand writes to its slices must not cost a million steps.
class LevelMap {
 public:
  // Makes [begin, end) a range that `raise` accepts.
  void add(uint64_t begin, uint64_t end);
  void raise(uint64_t begin, uint64_t end, const Levels& levels);
  // The highest levels of any byte in any range [begin, end).
  Levels highest(uint64_t begin, uint64_t end) const;

 private:
  // A treap. A node is the bytes from its `begin` to the next node's.
  struct Node {
    uint64_t begin;
    uint32_t priority;
    uint32_t child[2];
    Levels own;
    Levels pending;  // applies to all below, and is not yet in their `own` or `peak`
    Levels peak;     // of this node and all below
  };
  struct Window {
    uint64_t begin, end;
    bool holds(const Window& other) const { return begin <= other.begin && other.end <= end; }
    bool meets(const Window& other) const { return begin < other.end && other.begin < end; }
  };
  static constexpr Window kEverything{0, UINT64_MAX};

  uint32_t cut(uint32_t node, uint64_t address, Levels before);
  void raise(uint32_t node, Window subtree, Window range, const Levels& levels);
  void raise_all(uint32_t node, const Levels& levels);
  void measure(uint32_t node);
  Levels highest(uint32_t node, Window subtree, Window range, Levels above) const;
  uint64_t start_of(uint64_t address) const;

  std::vector<Node> nodes_;  // 0 stands for no node
  uint32_t root_ = 0;
};

}  // namespace ferrule
