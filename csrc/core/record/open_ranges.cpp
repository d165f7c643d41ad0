#include "core/record/open_ranges.h"

#include "core/base/process.h"

namespace ferrule {

bool OpenRanges::overlaps(const Span& span) {
  if (span.nbytes == 0) return false;
  std::lock_guard lock(mutex_);
  for (; !unindexed_.empty(); unindexed_.pop_back()) {
    List& list = *unindexed_.back();
    for (; list.indexed_ < list.items_.size(); ++list.indexed_) {
      List::Item& item = list.items_[list.indexed_];
      item.key = index_.insert(item.key.first, item.end);
    }
    list.place_ = List::kNowhere;
  }
  const auto* furthest = index_.furthest_from(span.end() - 1);
  return furthest && furthest->end > span.begin();
}

OpenRanges::List::~List() {
  if (!forked) truncate(0);
}

void OpenRanges::List::add(const Span& span) {
  if (span.nbytes == 0 || span.buffer->constants) return;
  std::lock_guard lock(all_.mutex_);
  if (items_.empty()) items_.reserve(32);
  items_.push_back({{span.begin(), 0}, span.end()});
  if (place_ != kNowhere) return;
  all_.unindexed_.push_back(this);
  place_ = all_.unindexed_.size() - 1;
}

void OpenRanges::List::truncate(size_t size) {
  if (size >= items_.size()) return;
  std::lock_guard lock(all_.mutex_);
  while (indexed_ > size) all_.index_.erase(items_[--indexed_].key);
  items_.resize(size);
  if (indexed_ < size || place_ == kNowhere) return;
  // No item is left to index, so leave `unindexed_`, whose last list takes this list's place.
  List* const last = all_.unindexed_.back();
  last->place_ = place_;
  all_.unindexed_[place_] = last;
  all_.unindexed_.pop_back();
  place_ = kNowhere;
}

void OpenRanges::List::clear() {
  truncate(0);
  std::vector<Item>().swap(items_);
}

}  // namespace ferrule
