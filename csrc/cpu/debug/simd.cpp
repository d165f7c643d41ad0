#include "cpu/debug/simd.h"

#include <cstring>
#include <type_traits>

namespace ferrule::cpu::debug {
namespace {

using SimdGroup = std::span<KernelThread, kSimdWidth>;

// As FR_SIMD in kernels/cpu/prelude.h does: integers wrap, and a NaN wins.
template <class T>
T combine(DebugSite::Kind kind, T a, T b) {
  if (kind != DebugSite::Kind::SimdSum) {
    return (kind == DebugSite::Kind::SimdMax ? a < b : b < a) || b != b ? b : a;
  }
  if constexpr (std::is_integral_v<T>) {
    return T(uint64_t(a) + uint64_t(b));
  } else {
    return a + b;
  }
}

// Combines the lanes in a butterfly's order, so that a float sum rounds as on the other devices.
template <class T>
void reduce(DebugSite::Kind kind, SimdGroup lanes) {
  T values[kSimdWidth];
  Taint taint;
  for (size_t lane = 0; lane < kSimdWidth; ++lane) {
    std::memcpy(&values[lane], &lanes[lane].operand, sizeof(T));
    if (!taint) taint = lanes[lane].operand_taint;
  }
  for (size_t distance = kSimdWidth / 2; distance; distance /= 2) {
    for (size_t lane = 0; lane < distance; ++lane) {
      values[lane] = combine(kind, values[lane], values[lane + distance]);
    }
  }
  for (KernelThread& lane : lanes) {
    std::memcpy(&lane.operand, values, sizeof(T));
    lane.operand_taint = taint;
  }
}

void shuffle(SimdGroup lanes) {
  Word operands[kSimdWidth];
  Taint taints[kSimdWidth];
  for (size_t lane = 0; lane < kSimdWidth; ++lane) {
    operands[lane] = lanes[lane].operand;
    taints[lane] = lanes[lane].operand_taint;
  }
  for (KernelThread& lane : lanes) {
    lane.operand = operands[lane.source_lane];
    lane.operand_taint = taints[lane.source_lane];
  }
}

}  // namespace

void exchange(const DebugSite& site, SimdGroup lanes) {
  if (site.kind == DebugSite::Kind::SimdShuffle) return shuffle(lanes);
  switch (site.dtype) {
    case DType::I32: return reduce<int32_t>(site.kind, lanes);
    case DType::U32: return reduce<uint32_t>(site.kind, lanes);
    case DType::I64: return reduce<int64_t>(site.kind, lanes);
    case DType::U64: return reduce<uint64_t>(site.kind, lanes);
    default: return reduce<float>(site.kind, lanes);
  }
}

}  // namespace ferrule::cpu::debug
