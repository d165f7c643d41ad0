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
  unsigned pipeline, reserved;
} FrLaunch;

typedef struct {
  unsigned site, pipeline;
  FrWord index, limit;
} FrFault;

typedef struct {
  unsigned id[3];     // this workgroup's position in the grid
  unsigned count[3];  // workgroups in the grid
  unsigned size[3];   // threads in a workgroup
} FrGroup;

#define FR_INLINE static inline __attribute__((always_inline))
#define FR_ENTRY                                                                               \
  __attribute__((visibility("default"))) void fr_main(const FrWord* fr_block, FrWord fr_first, \
                                                      FrWord fr_end, FrFault* fr_faults)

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
