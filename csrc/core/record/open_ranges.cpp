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
      item.key = index_.insert(item.bytes.begin, item.bytes.end, item.bytes);
    }
    list.place_ = List::kNowhere;
  }
  const auto* furthest = index_.furthest_from(span.end() - 1);
  if (!furthest || furthest->end <= span.begin()) return false;
  if (!span.footprint && !furthest->value.footprint) return true;
  const Footprint written = span.bytes();
  bool meets = false;
  index_.for_each_in(span.begin(), span.end(), [&](const Bytes& bound) {
    meets = meets ||
            written.meets(span.begin(), Footprint::of(bound.footprint, bound.end - bound.begin),
                          bound.begin);
  });
  return meets;
}

OpenRanges::List::~List() {
  if (!forked) truncate(0);
}

void OpenRanges::List::add(const Span& span) {
  if (span.nbytes == 0 || span.buffer->constants) return;
  std::lock_guard lock(all_.mutex_);
  if (items_.empty()) items_.reserve(32);
  items_.push_back({{span.begin(), span.end(), span.footprint}});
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
