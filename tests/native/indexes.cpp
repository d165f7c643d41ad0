// The indexes over address ranges, each against brute force.
#include <deque>
#include <list>
#include <map>
#include <random>
#include <set>

#include "core/base/error.h"
#include "core/queue/queued_uses.h"
#include "core/record/open_ranges.h"
#include "expect.h"

namespace ferrule {
namespace {

class Spans {
 public:
  explicit Spans(uint64_t seed) : random_(seed), nbytes_(64 << seed % 8) {
    buffer_->memory.address = 4096;
  }

  uint64_t below(uint64_t limit) { return random_() % limit; }
  Span next() {
    const size_t length = below(1 + (nbytes_ >> (2 + below(8))));
    return {buffer_, below(nbytes_ - length + 1), length};
  }

 private:
  std::mt19937_64 random_;
  const size_t nbytes_;
  const std::shared_ptr<Buffer> buffer_ = std::make_shared<Buffer>();
};

void interval_tree_matches_a_list(uint64_t seed) {
  Spans spans(seed);
  IntervalTree<int> tree;
  std::map<int, std::pair<Span, IntervalTree<int>::Key>> all;
  for (int step = 0; step < 200; ++step) {
    if (const Span span = spans.next(); span.nbytes) {
      all[step] = {span, tree.insert(span.begin(), span.end(), step)};
    }
    if (const auto victim = all.find(int(spans.below(step + 1))); victim != all.end()) {
      tree.erase(victim->second.second);
      all.erase(victim);
    }
    const Span asked = spans.next();
    uint64_t furthest = 0;
    std::multiset<int> expected, seen;
    for (const auto& [id, entry] : all) {
      if (entry.first.begin() <= asked.begin()) furthest = std::max(furthest, entry.first.end());
      if (entry.first.overlaps(asked)) expected.insert(id);
    }
    if (asked.nbytes) tree.for_each_in(asked.begin(), asked.end(), [&](int n) { seen.insert(n); });
    const auto* found = tree.furthest_from(asked.begin());
    expect((found ? found->end : 0) == furthest && seen == expected,
           concat("the interval tree is wrong at step ", step, " of seed ", seed));
  }
}

void open_ranges_match_their_lists(uint64_t seed) {
  Spans spans(seed);
  OpenRanges open;
  struct Recorded {
    explicit Recorded(OpenRanges& all) : list(all) {}
    OpenRanges::List list;
    std::vector<Span> spans;
  };
  std::list<Recorded> lists;
  for (int step = 0; step < 400; ++step) {
    if (lists.size() < 4) lists.emplace_back(open);
    const auto one = std::next(lists.begin(), long(spans.below(lists.size())));
    const uint64_t action = spans.below(10);
    const Span span = spans.next();
    if (action == 0) {
      lists.erase(one);
    } else if (action == 1) {
      one->spans.resize(spans.below(one->spans.size() + 1));
      one->list.truncate(one->spans.size());
    } else if (action < 8) {
      one->list.add(span);
      if (span.nbytes) one->spans.push_back(span);
    } else {
      bool expected = false;
      for (const Recorded& other : lists) {
        for (const Span& bound : other.spans) expected |= bound.overlaps(span);
      }
      expect(open.overlaps(span) == expected,
             concat("the open ranges are wrong at step ", step, " of seed ", seed));
    }
  }
}

// Steps stay queued long enough that most are indexed, and the index is rebuilt several times.
void queued_uses_match_a_scan(uint64_t seed) {
  Spans spans(seed);
  QueuedUses uses;
  std::deque<Batch> queue;
  Position begin((uint64_t{1} << 32) - 40);
  const auto batch_at = [&](Position position) {
    const Batch& batch = queue.at(position - begin);
    return batch.ranges.empty() ? nullptr : &batch;
  };
  for (int step = 0; step < 600; ++step) {
    if (spans.below(5) == 0) {
      Batch& batch = queue.emplace_back();
      for (auto n = spans.below(4); n--;) batch.ranges.push_back({spans.next(), !spans.below(2)});
    }
    if (queue.size() > 2 * (seed % 16) && spans.below(4) == 0) {
      queue.pop_front();
      ++begin;
    }
    const Span span = spans.next();
    const bool writes = spans.below(2);
    const Position end = begin + queue.size();
    Position expected = end;
    while (expected > begin && !conflicts(batch_at(expected - 1), span, writes)) --expected;
    const Position seen = uses.after_last_conflict(span, writes, {begin, end, batch_at});
    expect(std::max(seen, begin) == expected,
           concat("the queued uses are wrong at step ", step, " of seed ", seed));
  }
}

}  // namespace
}  // namespace ferrule

int main() {
  for (uint64_t seed = 0; seed < 48; ++seed) {
    ferrule::interval_tree_matches_a_list(seed);
    ferrule::open_ranges_match_their_lists(seed);
    ferrule::queued_uses_match_a_scan(seed);
  }
}
