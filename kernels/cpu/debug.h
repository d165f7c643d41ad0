// The kernel's side of csrc/cpu/debug/abi.h, which explains the fields.
//
// On a debug device, `fr_main` runs one thread until that thread ends or pauses. The checker in
// csrc/cpu/debug schedules the threads, and sees each of their accesses.

typedef u64 FrTaint;
#define FR_UNWRITTEN (~0ull)

typedef struct FrThread FrThread;

typedef struct {
  void* (*access)(FrThread*, u32 site, bool in_bounds, i64 offset, u64 element);
  void (*use)(FrThread*, u32 site, FrTaint);
  void (*fail)(FrThread*, u32 site, u64 index, u64 limit);
  const FrWord* block;
  FrReport* report;
  FrGroup group;
  FrTaint taints[16];
} FrChecker;

struct FrThread {
  FrChecker* checker;
  void* saved;
  u32 local_id[3], number;
  u32 paused_at, trips;
  u32 faulted, source_lane;
  union {
    i32 as_i32;
    u32 as_u32;
    i64 as_i64;
    u64 as_u64;
    f32 as_f32;
  } operand;
  FrTaint operand_taint;
};

#define FR_THREAD_ENTRY __attribute__((visibility("default"))) void fr_main(FrThread* thread)

// Returns to the scheduler. The thread's next turn jumps to the label.
#define FR_PAUSE(site)        \
  do {                        \
    thread->paused_at = site; \
    return;                   \
    resume_##site :;          \
  } while (0)

// Lets the workgroup's other threads run now and then.
#define FR_YIELD(site) \
  if (++thread->trips % 256 == 0) FR_PAUSE(site)

// The taint of a value that is computed from two others.
FR_INLINE FrTaint fr_either(FrTaint a, FrTaint b) { return a > b ? a : b; }

// These functions hold the branches that would otherwise stand at almost every statement, and
// would make a long kernel slow to compile.

// The taint that a read at `site` gets from a variable.
FR_OUTLINE FrTaint fr_read_variable(const FrThread* thread, u32 site, FrTaint held) {
  return held == FR_UNWRITTEN ? (u64)site << 32 | thread->number << 22 : held;
}

FR_OUTLINE void fr_use(FrThread* thread, u32 site, FrTaint taint) {
  if (taint) thread->checker->use(thread, site, taint);
}

FR_OUTLINE bool fr_check(FrThread* thread, u32 site, u64 index, u64 limit) {
  if (index >= limit) thread->checker->fail(thread, site, index, limit);
  return index < limit;
}

// Only one thread runs at a time, so an atomic is a plain update. Each returns the old element.
#define FR_UPDATE(p, updated)    \
  ({                             \
    const __auto_type at = p;    \
    const __auto_type old = *at; \
    *at = updated;               \
    old;                         \
  })
#define fr_atomic_add(p, x) FR_UPDATE(p, old + (x))
#define fr_atomic_min(p, x) FR_UPDATE(p, (x) < old ? (x) : old)
#define fr_atomic_max(p, x) FR_UPDATE(p, (x) > old ? (x) : old)
#define fr_atomic_cas(p, expected, desired) FR_UPDATE(p, old == (expected) ? (desired) : old)
