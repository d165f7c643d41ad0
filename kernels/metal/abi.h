// The device side of csrc/core/base/abi.h, for Metal.
//
// A generated kernel finds its argument block at [[buffer(30)]], and its k-th dynamic shared array
// at [[threadgroup(k)]]. It takes its arrays' addresses from the block, since MSL forbids two
// buffer arguments to overlap. A native kernel takes parameter n at [[buffer(n)]] instead, as in
// `constant uint& n [[buffer(2)]]`.
//
// Classic Metal compiles this as language 3.1, which is C++14.

#include <metal_stdlib>

// Even safe math fuses a multiply and an add within one statement. Language 3.1 may lack the
// pragma, and there a generated kernel is safe by having one operation in each statement.
#if __METAL_VERSION__ >= 320
#ifdef FR_FAST_MATH
#pragma METAL fp contract(fast)
#else
#pragma METAL fp contract(off)
#endif
#endif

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
  u64 thread_id[3], axes;
};

#define FR_PRINT_CAPACITY (1u << 17)  // PrintLog::kCapacity
#define FR_PRINT_MAX_VALUES 64        // PrintLog::kMaxValues
struct FrPrintLog {
  metal::atomic_uint used;
  u32 reserved;
  metal::atomic_uint dropped_low, dropped_high;  // Metal has no 64-bit atomic add
  u64 words[FR_PRINT_CAPACITY + FR_PRINT_MAX_VALUES];
};

// The block's fault record is one of these, if the kernel prints: SharedReport in
// csrc/metal/shared_report.h.
struct FrSharedReport {
  FrFaultRecord fault;
  FrPrintLog prints;
};

// `first_group` is BlockHeader's, in csrc/metal/arguments.h. The words start with a Launch.
template <int Words>
struct FrBlock {
  u32 first_group[4];
  u64 word[Words];
};

template <int Words>
FR_INLINE u32 fr_group_count(constant FrBlock<Words>& block, int axis) {
  return u32(block.word[4 + axis / 2] >> axis % 2 * 32);  // Launch::groups
}

template <int Words>
FR_INLINE device FrFaultRecord* fr_fault_record(constant FrBlock<Words>& block) {
  return reinterpret_cast<device FrFaultRecord*>(block.word[0]);  // Launch::fault
}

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

// Returns whether the thread has a fault, and was the first to report one.
template <int Words, class T>
FR_INLINE bool fr_report(constant FrBlock<Words>& block, thread const FrFault<T>& fault) {
  if (fault.site == 0) return false;
  device FrFaultRecord* record = fr_fault_record(block);
  if (fr_exchange_if(&record->site, 0u, fault.site) != 0) return false;
  record->pipeline = u32(block.word[7]);  // Launch::pipeline
  record->index = fault.index;
  record->limit = fault.limit;
  return true;
}

// Adds the thread's global id to the fault that `fr_report` has just recorded.
template <int Words>
FR_INLINE void fr_report_thread(constant FrBlock<Words>& block, u64 x, u64 y, u64 z) {
  device FrFaultRecord* record = fr_fault_record(block);
  record->thread_id[0] = x;
  record->thread_id[1] = y;
  record->thread_id[2] = z;
  record->axes = block.word[3] > 1 ? 3 : block.word[2] > 1 ? 2 : 1;  // Launch::threads
}

// Claims a record of `count` values for the kernel's format number `format`. Returns where the
// values go, or null if the log is full.
template <int Words>
FR_INLINE device u64* fr_print(constant FrBlock<Words>& block, u32 format, u32 count) {
  device FrPrintLog* log = &reinterpret_cast<device FrSharedReport*>(block.word[0])->prints;
  u32 at = metal::atomic_load_explicit(&log->used, metal::memory_order_relaxed);
  if (at < FR_PRINT_CAPACITY) {
    at = metal::atomic_fetch_add_explicit(&log->used, 1u + count, metal::memory_order_relaxed);
  }
  if (at >= FR_PRINT_CAPACITY) {
    if (metal::atomic_fetch_add_explicit(&log->dropped_low, 1u, metal::memory_order_relaxed) ==
        ~0u) {
      metal::atomic_fetch_add_explicit(&log->dropped_high, 1u, metal::memory_order_relaxed);
    }
    return nullptr;
  }
  log->words[at] = block.word[7] << 32 | format;  // Launch::pipeline is the word's low half
  return log->words + at + 1;
}
