// SIMD operations among threads that have paused at one.
#pragma once

#include <span>

#include "core/seam/debug_info.h"
#include "cpu/debug/abi.h"

namespace ferrule::cpu::debug {

inline constexpr size_t kSimdWidth = 32;

// Replaces each lane's `operand` and `operand_taint` with the result of the operation at `site`.
void exchange(const DebugSite& site, std::span<KernelThread, kSimdWidth> lanes);

}  // namespace ferrule::cpu::debug
