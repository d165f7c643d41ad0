#include "core/base/footprint.h"

#include <algorithm>
#include <numeric>

namespace ferrule {
namespace {

// Solves the bounded Diophantine equation sum(position[k] * stride[k]) == offset, by a depth-first
// search from the largest stride down.
class OffsetSearch {
 public:
  explicit OffsetSearch(const std::vector<Axis>& axes) : axes_(axes) {
    uint64_t reach = axes[0].reach(), divisor = 0;
    levels_.push_back({0, 0});
    for (size_t k = 1; k < axes.size(); ++k) {
      divisor = std::gcd(divisor, axes[k].stride);
      levels_.push_back({reach, divisor});
      reach += axes[k].reach();
    }
  }

  // Whether axes 0 to `k` can make `offset`.
  bool finds(size_t k, uint64_t offset) {
    const uint64_t run = axes_[0].extent;
    if (k == 0) return offset < run;
    const auto [reach_below, divisor] = levels_[k];
    if (offset % divisor >= run) return false;
    const auto [extent, stride] = axes_[k];
    const uint64_t first = offset > reach_below ? (offset - reach_below - 1) / stride + 1 : 0;
    for (uint64_t at = first; at <= std::min(extent - 1, offset / stride); ++at) {
      if (++steps_ > Footprint::kMaxSteps || finds(k - 1, offset - at * stride)) return true;
    }
    return false;
  }

 private:
  struct Level {
    uint64_t reach_below;  // of the axes with smaller strides, together
    uint64_t divisor;      // of the strides from axis 1 up to this one
  };

  const std::vector<Axis>& axes_;
  std::vector<Level> levels_;
  uint64_t steps_ = 0;
};

void sort_by_stride(std::vector<Axis>& axes) {
  std::erase_if(axes, [](const Axis& axis) { return axis.extent == 1; });
  std::ranges::sort(axes, {}, &Axis::stride);
}

}  // namespace

Footprint::Footprint(std::vector<Axis> axes) : axes_{{1, 1}} {
  sort_by_stride(axes);
  for (const Axis& axis : axes) {
    size_ += axis.reach();
    // An axis extends a finer one if each of its steps lands on that one, or just past its end.
    const auto finer = std::ranges::find_if(axes_, [&](const Axis& other) {
      return axis.stride % other.stride == 0 && axis.stride / other.stride <= other.extent;
    });
    if (finer == axes_.end()) {
      axes_.push_back(axis);
    } else {
      finer->extent += axis.reach() / finer->stride;
    }
  }
}

bool Footprint::has(uint64_t offset) const {
  return offset < size_ && OffsetSearch(axes_).finds(axes_.size() - 1, offset);
}

// A footprint is symmetric. So the two meet if an offset forwards from the start of one, and an
// offset backwards from the end of the other, add up to the distance between those two addresses.
bool Footprint::meets(uint64_t start, const Footprint& other, uint64_t other_start) const {
  const uint64_t other_last = other_start + other.size_ - 1;
  if (other_last < start) return false;
  std::vector<Axis> both = axes_;
  both.insert(both.end(), other.axes_.begin(), other.axes_.end());
  return Footprint(std::move(both)).has(other_last - start);
}

// The gaps between the steps of each axis are a footprint too. `other` must meet none of those.
bool Footprint::holds(uint64_t start, const Footprint& other, uint64_t other_start) const {
  if (start == other_start && *this == other) return true;
  if (other_start < start || other_start + other.size_ > start + size_) return false;
  uint64_t covered = axes_[0].extent;  // the size of one step of the next axis
  for (auto axis = axes_.begin() + 1; axis != axes_.end(); covered += (axis++)->reach()) {
    if (axis->stride < covered) return false;
    if (axis->stride == covered) continue;
    std::vector<Axis> gaps{{axis->stride - covered, 1}, {axis->extent - 1, axis->stride}};
    gaps.insert(gaps.end(), axis + 1, axes_.end());
    if (Footprint(std::move(gaps)).meets(start + covered, other, other_start)) return false;
  }
  return true;
}

// Take the axis of the largest stride on which the two positions differ. Their offsets are equal if
// one step or more along that axis can be undone by steps either way along the finer axes.
bool repeats_an_offset(std::vector<Axis> axes) {
  sort_by_stride(axes);
  std::vector<Axis> either_way;
  uint64_t reach = 0;
  for (const Axis& axis : axes) {
    if (axis.stride <= reach) {
      std::vector<Axis> steps = either_way;
      steps.push_back({axis.extent - 1, axis.stride});
      if (Footprint(std::move(steps)).has(reach - axis.stride)) return true;
    }
    either_way.push_back({2 * axis.extent - 1, axis.stride});
    reach += axis.reach();
  }
  return false;
}

}  // namespace ferrule
