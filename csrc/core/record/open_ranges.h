// The bytes that a device's uncommitted command buffers bind. Device::write refuses to write them,
// since the write would run before work that was recorded earlier.
#pragma once

#include <mutex>
#include <vector>

#include "core/base/interval_tree.h"
#include "core/seam/memory.h"

namespace ferrule {

// Thread-safe. Recording only appends to a list. The lists are indexed only in `overlaps`, so a
// program that does not write while it records never pays for the index.
class OpenRanges {
 public:
  class List;

  // Exact to the byte, so a view may be written while an interleaved one is bound.
  bool overlaps(const Span& span);

 private:
  struct Bytes {
    uint64_t begin, end;
    FootprintRef footprint;
  };

  std::mutex mutex_;
  IntervalTree<Bytes> index_;
  std::vector<List*> unindexed_;  // the lists that have grown since the last `overlaps`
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
  // Removes all ranges, and frees the storage.
  void clear();

 private:
  friend OpenRanges;
  static constexpr size_t kNowhere = SIZE_MAX;

  struct Item {
    Bytes bytes;
    IntervalTree<Bytes>::Key key = {};  // once the item is indexed
  };

  OpenRanges& all_;
  std::vector<Item> items_;
  size_t indexed_ = 0;       // this many items, from the first, are in the index
  size_t place_ = kNowhere;  // this list's index in `unindexed_`
};

}  // namespace ferrule
