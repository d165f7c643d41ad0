// The device side of csrc/core/base/abi.h, for the CPU.
//
// Every kernel's library exports `fr_main`, which runs workgroups [first, end), numbered flat with
// x fastest. A native kernel's entry is called from there once for each workgroup, with a pointer
// for each array, each scalar by value, a pointer for each dynamic shared array, and an FrGroup.

typedef __UINT64_TYPE__ FrWord;

typedef struct {
  FrWord fault;
  FrWord threads[3];
  unsigned groups[3], group[3];
  unsigned pipeline, cost;
} FrLaunch;

typedef struct {
  unsigned site, pipeline;
  FrWord index, limit;
  FrWord thread[3], axes;
} FrFault;

#define FR_PRINT_CAPACITY (1u << 17)  // PrintLog::kCapacity
typedef struct {
  unsigned used, reserved;
  FrWord dropped;
  FrWord words[];
} FrPrintLog;

// KernelReport in csrc/cpu/report.h. All the threads of a submission share one.
typedef struct {
  FrFault fault;
  FrPrintLog* prints;
} FrReport;

typedef struct {
  unsigned id[3];     // this workgroup's position in the grid
  unsigned count[3];  // workgroups in the grid
  unsigned size[3];   // threads in a workgroup
} FrGroup;

#define FR_INLINE static inline __attribute__((always_inline))
#define FR_OUTLINE static __attribute__((noinline, unused))
#define FR_COLD FR_OUTLINE __attribute__((cold))
#define FR_ENTRY                                                                               \
  __attribute__((visibility("default"))) void fr_main(const FrWord* fr_block, FrWord fr_first, \
                                                      FrWord fr_end, FrReport* fr_report)

// Cache-line aligned, on the worker's stack.
#define FR_DYNAMIC_SHARED(nbytes) __builtin_alloca_with_align((nbytes), 512)

FR_INLINE FrGroup fr_group_at(const FrWord* block, FrWord flat) {
  const FrLaunch* launch = (const FrLaunch*)block;
  const unsigned *count = launch->groups, *size = launch->group;
  FrGroup group = {
      {(unsigned)flat, 0, 0}, {count[0], count[1], count[2]}, {size[0], size[1], size[2]}};
  if (flat >= count[0]) {  // most grids have one row, and need no division
    const FrWord row = flat / count[0];
    group.id[0] = flat % count[0];
    group.id[1] = row % count[1];
    group.id[2] = row / count[1];
  }
  return group;
}

// Moves `group` on by `n` workgroups along x. It may reach the end of its row, and then wraps to
// the next row, but must not pass that end.
FR_INLINE void fr_advance(FrGroup* group, unsigned n) {
  if ((group->id[0] += n) < group->count[0]) return;
  group->id[0] = 0;
  if (++group->id[1] < group->count[1]) return;
  group->id[1] = 0;
  ++group->id[2];
}

FR_INLINE float fr_word_as_float(FrWord word) {
  const union {
    unsigned bits;
    float value;
  } pun = {(unsigned)word};
  return pun.value;
}

FR_INLINE FrWord fr_float_as_word(float value) {
  const union {
    float value;
    unsigned bits;
  } pun = {value};
  return pun.bits;
}

// Faults

// Records a fault, unless one is recorded already. Returns whether this call recorded it, and so
// may write more about it to the report.
FR_COLD int fr_fault(FrReport* report, const FrWord* block, unsigned site, FrWord index,
                     FrWord limit) {
  FrFault* const fault = &report->fault;
  unsigned none = 0;
  if (__atomic_load_n(&fault->site, __ATOMIC_RELAXED) ||
      !__atomic_compare_exchange_n(&fault->site, &none, site, 0, __ATOMIC_RELAXED,
                                   __ATOMIC_RELAXED)) {
    return 0;
  }
  fault->pipeline = ((const FrLaunch*)block)->pipeline;
  fault->index = index;
  fault->limit = limit;
  return 1;
}

// Like `fr_fault`, and records the thread whose global id is (x, y, z).
FR_COLD int fr_fault_in_thread(FrReport* report, const FrWord* block, unsigned site, FrWord index,
                               FrWord limit, FrWord x, FrWord y, FrWord z) {
  if (!fr_fault(report, block, site, index, limit)) return 0;
  const FrWord* const threads = ((const FrLaunch*)block)->threads;
  FrFault* const fault = &report->fault;
  fault->thread[0] = x, fault->thread[1] = y, fault->thread[2] = z;
  fault->axes = threads[2] > 1 ? 3 : threads[1] > 1 ? 2 : 1;
  return 1;
}

// Printing

FR_INLINE int fr_log_is_full(const FrReport* report) {
  return __atomic_load_n(&report->prints->used, __ATOMIC_RELAXED) >= FR_PRINT_CAPACITY;
}

FR_INLINE void fr_count_dropped(FrReport* report, FrWord records) {
  __atomic_fetch_add(&report->prints->dropped, records, __ATOMIC_RELAXED);
}

// Appends one thread's record for the kernel's format number `format`, which has `count` values.
FR_OUTLINE void fr_print(FrReport* report, const FrWord* block, unsigned format, unsigned count,
                         const FrWord* values) {
  FrPrintLog* const log = report->prints;
  const unsigned at = fr_log_is_full(report)
                          ? FR_PRINT_CAPACITY
                          : __atomic_fetch_add(&log->used, 1 + count, __ATOMIC_RELAXED);
  if (at >= FR_PRINT_CAPACITY) return fr_count_dropped(report, 1);
  log->words[at] = (FrWord)((const FrLaunch*)block)->pipeline << 32 | format;
  for (unsigned n = 0; n < count; ++n) log->words[at + 1 + n] = values[n];
}
