// The bytes that a device's open command buffers bind, which a host write must not overtake.
#pragma once

#include <mutex>
#include <vector>

#include "core/base/interval_tree.h"
#include "core/seam/memory.h"

namespace ferrule {

// Thread-safe. Recording only appends to a list. The lists are indexed when a write asks, so a
// program that does not write while it records never pays for the index.
class OpenRanges {
 public:
  class List;

  bool overlaps(const Span& span);

 private:
  std::mutex mutex_;
  IntervalTree<> index_;
  std::vector<List*> unindexed_;  // the lists that have grown since the last question
};

// One command buffer's ranges. It is for one thread at a time.
class OpenRanges::List {
 public:
  explicit List(OpenRanges& all) : all_(all) {}
  ~List();
  List(const List&) = delete;

  void add(const Span& span);
  size_t size() const { return items_.size(); }
  // Keeps the first `size` ranges.
  void truncate(size_t size);
  // Frees the storage too.
  void clear();

 private:
  friend OpenRanges;
  static constexpr size_t kNowhere = SIZE_MAX;

  struct Item {
    IntervalTree<>::Key key;  // until it is indexed, only where it begins
    uint64_t end;
  };

  OpenRanges& all_;
  std::vector<Item> items_;
  size_t indexed_ = 0;       // the first so many items
  size_t place_ = kNowhere;  // in `unindexed_`
};

}  // namespace ferrule
