// Maps every byte of the address space to two levels, with range-max updates and queries.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>

namespace ferrule {

// The lowest level at which a later command may use some bytes.
struct Levels {
  uint32_t to_read = 0;   // above the last writer
  uint32_t to_write = 0;  // above the last user of any kind

  void raise(Levels other) {
    to_read = std::max(to_read, other.to_read);
    to_write = std::max(to_write, other.to_write);
  }
};

// Every call takes O(log n), however many earlier ranges it spans: a thousand reads of a whole
// buffer after a thousand writes to its slices must not cost a million steps. The tree is a B-tree,
// since a large binary tree takes a cache miss at each node of a much longer path.
// Ranges are [begin, end), and not empty.
class LevelMap {
 public:
  void raise(uint64_t begin, uint64_t end, Levels levels);
  // The highest levels of any byte in the range.
  Levels highest(uint64_t begin, uint64_t end) const;

 private:
  struct Node;

  // The bytes from `begin` to the next run's `begin`. A byte's levels are the highest `floor` on
  // its path from the root to a leaf, so an update never has to be pushed down to the children.
  struct Run {
    uint64_t begin = 0;
    Levels floor;                 // every byte of the run has at least these levels
    Levels peak;                  // the highest `floor` here or below
    std::unique_ptr<Node> parts;  // the child node, or null in a leaf

    void measure();  // recomputes `peak`
  };

  // `limit` is where the node's last run ends.
  struct Node {
    static constexpr uint32_t kWidth = 16;
    uint32_t count = 1;
    Run runs[kWidth];

    void raise(uint64_t begin, uint64_t end, uint64_t limit, Levels levels);
    Levels highest(uint64_t begin, uint64_t end, uint64_t limit) const;
    // One `raise` adds at most a run for each end of its range.
    bool crowded() const { return count + 2 > kWidth; }
    uint32_t holder(uint64_t address) const;
    uint64_t end_of(uint32_t at, uint64_t limit) const;
    void split(uint32_t at, uint64_t address);
  };

  std::unique_ptr<Node> root_;
};

}  // namespace ferrule
