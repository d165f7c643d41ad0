// The device side of csrc/core/base/abi.h, for Metal.
//
// Array n is at [[buffer(n)]], and the k-th dynamic shared array at [[threadgroup(k)]]. A generated
// kernel finds its argument block at [[buffer(30)]]. A native kernel takes each scalar at its own
// slot instead, as in `constant uint& n [[buffer(2)]]`.

#include <metal_stdlib>

typedef int8_t i8;
typedef uint8_t u8;
typedef int16_t i16;
typedef uint16_t u16;
typedef int32_t i32;
typedef uint32_t u32;
typedef int64_t i64;
typedef uint64_t u64;
typedef float f32;

#define FR_INLINE static inline __attribute__((always_inline))

struct FrFaultRecord {
  metal::atomic_uint site;
  u32 pipeline;
  u64 index, limit;
};

// Word n of the block is `rest[n - 1]`.
template <int Words>
struct FrBlock {
  device FrFaultRecord* fault;
  u64 rest[Words - 1];
};

// A thread keeps its first fault in registers and reports it on exit, so a check has no branch.
template <class T>
struct FrFault {
  u32 site;
  T index, limit;
};

template <class T, class Index>
FR_INLINE bool fr_check(thread FrFault<T>& fault, u32 site, Index index, Index limit) {
  const bool ok = index < limit;
  if (!ok && fault.site == 0) {
    fault.site = site;
    fault.index = index;
    fault.limit = limit;
  }
  return ok;
}

// Whether `first + k * (second - first) < limit` for each k below `count`. The stride may be
// negative.
template <class Index, class Count>
FR_INLINE bool fr_stays_below(Index first, Index second, Count count, Index limit) {
  const Index up = second - first, down = first - second;
  if (first >= limit || up == 0) return first < limit;
  return count - 1 <= (up <= down ? (limit - 1 - first) / up : first / down);
}

// A strong compare-and-swap, which returns the old value. Metal has only the weak form, which may
// fail spuriously.
template <class Pointer, class T>
FR_INLINE T fr_exchange_if(Pointer p, T expected, T desired) {
  T seen = expected;
  while (!metal::atomic_compare_exchange_weak_explicit(
             p, &seen, desired, metal::memory_order_relaxed, metal::memory_order_relaxed) &&
         seen == expected) {
  }
  return seen;
}

template <int Words, class T>
FR_INLINE void fr_report(constant FrBlock<Words>& block, thread const FrFault<T>& fault) {
  if (fault.site == 0) return;
  device FrFaultRecord* record = block.fault;
  if (fr_exchange_if(&record->site, 0u, fault.site) != 0) return;
  record->pipeline = u32(block.rest[6]);  // Launch::pipeline
  record->index = fault.index;
  record->limit = fault.limit;
}
