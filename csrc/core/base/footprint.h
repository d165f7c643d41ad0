// Which bytes of a range a strided view covers, and exact tests between two such sets.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace ferrule {

struct Axis {
  uint64_t extent, stride;

  // From its first position to its last.
  uint64_t reach() const { return (extent - 1) * stride; }
  bool operator==(const Axis&) const = default;
};

// The offsets that are a sum of one position on each axis. Axes that together step evenly are
// merged, so the order of a view's axes, and how they are split, make no difference.
class Footprint {
 public:
  // The search in `has` is exponential in the worst case. Views made by slicing stay far below this
  // many steps. After them `has` answers true, so that a caller takes two sets to overlap.
  static constexpr uint64_t kMaxSteps = 1 << 24;

  // No extent may be 0.
  explicit Footprint(std::vector<Axis> axes);
  // A copy of `gapped` or, if that is null, all of `size` offsets.
  static Footprint of(const std::shared_ptr<const Footprint>& gapped, uint64_t size) {
    return gapped ? *gapped : Footprint({{size, 1}});
  }

  // By rising stride. The first has stride 1, and is a run of adjoining offsets.
  const std::vector<Axis>& axes() const { return axes_; }
  bool is_dense() const { return axes_.size() == 1; }
  // The last offset plus one.
  uint64_t size() const { return size_; }
  bool has(uint64_t offset) const;
  // In these two, the sets are placed at the addresses `start` and `other_start`.
  bool meets(uint64_t start, const Footprint& other, uint64_t other_start) const;
  // If this set's axes interleave, as slicing never makes them, it holds only its equal.
  bool holds(uint64_t start, const Footprint& other, uint64_t other_start) const;

  bool operator==(const Footprint&) const = default;

 private:
  std::vector<Axis> axes_;
  uint64_t size_ = 1;
};

// Null stands for every byte of a range.
using FootprintRef = std::shared_ptr<const Footprint>;

// Whether two different positions of `axes` have the same offset.
bool repeats_an_offset(std::vector<Axis> axes);

}  // namespace ferrule
