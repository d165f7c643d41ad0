// Vectors and masks for generated C. It includes nothing: immintrin.h alone takes longer to compile
// than most kernels.
//
// A gang is FR_GANG threads that run in lockstep, as FR_PARTS native vectors (parts) of FR_V lanes.
// A per-thread bool is a vi32 of 0 and -1, and a mask is a u32 with a bit for each lane. Every
// primitive has a portable form; a form for one instruction set only adds speed. See docs/cpu.md.
//
// Before this file, the emitter defines FR_V, FR_GANG and FR_WIDE_INDEX (whether indices have 64
// bits). It also defines FR_MASKED, FR_GATHER and FR_SERIES, each as FR_INLINE or FR_OUTLINE.

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef _Bool bool;
enum { false, true };

#define FR_VECTOR(T, n) T __attribute__((vector_size(sizeof(T) * (n))))
#define FR_TYPE(T)                 \
  typedef FR_VECTOR(T, FR_V) v##T; \
  typedef T unaligned_##T __attribute__((vector_size(sizeof(T) * FR_V), aligned(1)));
// clang-format off
FR_TYPE(i8) FR_TYPE(u8) FR_TYPE(i16) FR_TYPE(u16) FR_TYPE(i32) FR_TYPE(u32) FR_TYPE(i64) FR_TYPE(u64)
FR_TYPE(f32)
    // clang-format on
    typedef FR_VECTOR(double, FR_V) vf64;
typedef vi32 vbool;

#if FR_WIDE_INDEX
typedef i64 FrIndex;
typedef vi64 vindex;
#else
typedef i32 FrIndex;
typedef vi32 vindex;
#endif

#define FR_AVX512 (FR_V == 16 && __AVX512BW__ && __AVX512DQ__ && __AVX512VL__)
#define FR_AVX2 (FR_V == 8 && __AVX2__ && __FMA__ && __F16C__)
#define FR_NEON (FR_V == 4 && __aarch64__)
// Whether to name instructions by builtins or asm. gcc needs that for a conversion or a loop over
// lanes, where clang finds the right instruction itself.
#define FR_HINT (!__clang__)

#define FR_PARTS (FR_GANG / FR_V)
#define FR_ALL (~0u >> (32 - FR_GANG))  // the mask of a whole gang
#define FR_FULL ((1u << FR_V) - 1)      // the mask of a whole part
#define FR_PART(lanes, part) ((lanes) >> (part) * FR_V & FR_FULL)
#define FR_LIKELY(x) __builtin_expect(!!(x), 1)
#define FR_UNLIKELY(x) __builtin_expect(!!(x), 0)
#define FR_RARELY(x) __builtin_expect_with_probability(!!(x), 1, 0.0001)
#define FR_UNROLL _Pragma("GCC unroll 16")
#define FR_CONVERT __builtin_convertvector
// Makes the compiler forget what a variable holds.
#define FR_HIDE(x)                       \
  ({                                     \
    __auto_type hidden = x;              \
    __asm__ volatile("" : "+m"(hidden)); \
    x = hidden;                          \
  })

// FR_EACH(F, x) is the list F(0, x), F(1, x), ... with an item for each lane of a part.
#define FR_EACH4(F, x, n) F(n, x), F(n + 1, x), F(n + 2, x), F(n + 3, x)
#if FR_V == 4
#define FR_EACH(F, x) FR_EACH4(F, x, 0)
#elif FR_V == 8
#define FR_EACH(F, x) FR_EACH4(F, x, 0), FR_EACH4(F, x, 4)
#else
#define FR_EACH(F, x) FR_EACH4(F, x, 0), FR_EACH4(F, x, 4), FR_EACH4(F, x, 8), FR_EACH4(F, x, 12)
#endif
#define FR_SAME(lane, x) (x)
#define FR_FROM(lane, x) ((x) + (lane))
#define FR_BIT(lane, x) (1 << (lane))
#define FR_ACROSS(lane, distance) (((lane) ^ (distance)) % FR_V)

#if __clang__
#define FR_SHUFFLE(a, b, F, x) __builtin_shufflevector(a, b, FR_EACH(F, x))
#else
#define FR_SHUFFLE(a, b, F, x)                                                              \
  __builtin_shuffle(a, b,                                                                   \
                    __builtin_choose_expr(sizeof(a) == sizeof(vi32), (vi32){FR_EACH(F, x)}, \
                                          (vi64){FR_EACH(F, x)}))
#endif

// One lane of a varying value, whose parts are the last arguments.
#define FR_LANE(T, lane, ...) (((const T*)(const v##T[]){__VA_ARGS__})[lane])

// Masks. fr_bits makes one part's mask from a vbool, and fr_lanes does the reverse.

FR_INLINE u32 fr_bits(vbool x) {
#if FR_AVX512
  return (u16)__builtin_ia32_cvtd2mask512(x);
#elif FR_AVX2
  return __builtin_ia32_movmskps256((vf32)x);
#elif FR_NEON
  u32 bits;
  __asm__("addv %s0, %1.4s" : "=w"(bits) : "w"(x & (vi32){FR_EACH(FR_BIT, 0)}));
  return bits;
#else
  u32 bits = 0;
  FR_UNROLL for (int l = 0; l < FR_V; ++l) bits |= x[l] & 1 << l;
  return bits;
#endif
}

FR_INLINE vbool fr_lanes(u32 bits) {
  return ((vi32){FR_EACH(FR_SAME, (i32)bits)} & (vi32){FR_EACH(FR_BIT, 0)}) != 0;
}

FR_INLINE u32 fr_first_lanes(u64 n) { return n >= FR_GANG ? FR_ALL : (1u << n) - 1; }
FR_INLINE int fr_first_lane(u32 lanes) { return __builtin_ctz(lanes); }

// Compares the contiguous value `base + lane`, which may wrap around, with the scalar `n`. fr_equal
// and fr_below give the mask of the lanes in which it is == n and < n. If `base < fr_room(n)`,
// every lane is below n. The signed forms add SIGN, which maps signed order onto unsigned order.
#define FR_COUNTING(S, U, SIGN)                                                                 \
  FR_INLINE u32 fr_equal_##U(U base, U n) { return n - base < FR_GANG ? 1u << (n - base) : 0; } \
  FR_INLINE U fr_room_##U(U n) { return n - (n < FR_GANG - 1 ? n : FR_GANG - 1); }              \
  FR_INLINE u32 fr_below_##U(U base, U n) {                                                     \
    if (FR_LIKELY(base < fr_room_##U(n))) return FR_ALL;                                        \
    const u32 wrapped = ~base < FR_GANG - 1 ? fr_first_lanes(n) << -base & FR_ALL : 0;          \
    return wrapped | (base < n ? fr_first_lanes(n - base) : 0);                                 \
  }                                                                                             \
  FR_INLINE u32 fr_equal_##S(S base, S n) { return fr_equal_##U(base, n); }                     \
  FR_INLINE u32 fr_below_##S(S base, S n) { return fr_below_##U((U)base + SIGN, (U)n + SIGN); }
FR_COUNTING(i32, u32, (1u << 31))
FR_COUNTING(i64, u64, (1ull << 63))

// Per-thread values

#define FR_VALUES(T, BITS)                                                 \
  FR_INLINE v##T fr_splat_##T(T x) { return (v##T){FR_EACH(FR_SAME, x)}; } \
  FR_INLINE v##T fr_select_##T(vbool take, v##T a, v##T b) {               \
    const BITS mask = FR_CONVERT(take, BITS);                              \
    return (v##T)(((BITS)a & mask) | ((BITS)b & ~mask));                   \
  }
FR_VALUES(f32, vi32)
FR_VALUES(i32, vi32)
FR_VALUES(u32, vi32)
FR_VALUES(i64, vi64)
FR_VALUES(u64, vi64)
FR_INLINE vbool fr_splat_bool(bool x) { return fr_splat_i32(-(i32)x); }
#define fr_select_bool fr_select_i32
// One part of the contiguous value `base + lane`.
#define FR_COUNT(T, base, part) (fr_splat_##T(base) + (v##T){FR_EACH(FR_FROM, (part) * FR_V)})

// 64-bit lanes span two registers, which gcc would compare one lane at a time.
FR_INLINE vbool fr_eq_u64(vu64 a, vu64 b) { return FR_CONVERT((a ^ b) | (a ^ b) >> 32, vi32) == 0; }
FR_INLINE vbool fr_lt_u64(vu64 a, vu64 b) {
  return FR_CONVERT(((~a & b) | (~(a ^ b) & (a - b))) >> 32, vi32) < 0;
}
FR_INLINE vbool fr_eq_i64(vi64 a, vi64 b) { return fr_eq_u64((vu64)a, (vu64)b); }
FR_INLINE vbool fr_lt_i64(vi64 a, vi64 b) {
  return fr_lt_u64((vu64)a ^ 1ull << 63, (vu64)b ^ 1ull << 63);
}
#define fr_lt_f32(a, b) ((a) < (b))
#define fr_lt_i32(a, b) ((a) < (b))
#define fr_lt_u32(a, b) ((a) < (b))

// These vector units have no integer division. Dividing two 32-bit integers as doubles and
// truncating gives the exact quotient.
#define FR_DIVISION(T)                                                  \
  FR_INLINE v##T fr_div_##T(v##T a, v##T b) {                           \
    return FR_CONVERT(FR_CONVERT(a, vf64) / FR_CONVERT(b, vf64), v##T); \
  }                                                                     \
  FR_INLINE v##T fr_rem_##T(v##T a, v##T b) { return a - fr_div_##T(a, b) * b; }
FR_DIVISION(i32)
FR_DIVISION(u32)

// SIMD operations. A reduction combines lanes in the order of a GPU's butterfly reduction, so that
// float sums round in the same way.

#define FR_REDUCTION(NAME, T, COMBINE)                                         \
  FR_INLINE v##T fr_pair_##NAME##_##T(v##T a, v##T b) { return COMBINE; }      \
  FR_INLINE T fr_fold_##NAME##_##T(v##T x) {                                   \
    if (FR_V > 8) x = fr_pair_##NAME##_##T(x, FR_SHUFFLE(x, x, FR_ACROSS, 8)); \
    if (FR_V > 4) x = fr_pair_##NAME##_##T(x, FR_SHUFFLE(x, x, FR_ACROSS, 4)); \
    x = fr_pair_##NAME##_##T(x, FR_SHUFFLE(x, x, FR_ACROSS, 2));               \
    return fr_pair_##NAME##_##T(x, FR_SHUFFLE(x, x, FR_ACROSS, 1))[0];         \
  }

#define FR_SIMD(T, B_IS_NAN)                                                    \
  FR_REDUCTION(sum, T, a + b)                                                   \
  FR_REDUCTION(max, T, fr_select_##T(fr_lt_##T(a, b) | (B_IS_NAN), b, a))       \
  FR_REDUCTION(min, T, fr_select_##T(fr_lt_##T(b, a) | (B_IS_NAN), b, a))       \
  FR_INLINE v##T fr_permute_##T(const v##T* parts, vi32 from) {                 \
    FR_PERMUTE_NATIVELY(T);                                                     \
    v##T x = {0};                                                               \
    FR_UNROLL for (int l = 0; l < FR_V; ++l) x[l] = ((const T*)parts)[from[l]]; \
    return x;                                                                   \
  }
#if FR_AVX512 && FR_GANG == 32 && FR_HINT
#define FR_PERMUTE_NATIVELY(T)                                    \
  if (sizeof(T) == 4) return *(const v##T*)(vi32[2]) {            \
      __builtin_shuffle(*(vi32*)parts, *(vi32*)(parts + 1), from) \
    }
#else
#define FR_PERMUTE_NATIVELY(T)
#endif
FR_SIMD(f32, b != b)
FR_SIMD(i32, 0)
FR_SIMD(u32, 0)
FR_SIMD(i64, 0)
FR_SIMD(u64, 0)

// Dispatch

FR_INLINE u64 fr_min(u64 a, u64 b) { return a < b ? a : b; }

// The end, along an axis, of the threads of `n` workgroups from `group` on. The grid may end inside
// the last of those workgroups.
FR_INLINE u64 fr_stop(const FrWord* block, const FrGroup* group, int axis, u64 n) {
  return fr_min((group->id[axis] + n) * group->size[axis], ((const FrLaunch*)block)->threads[axis]);
}

// Reports a failed assertion in thread number `n`, counted flat, of the workgroup whose first
// thread has the global id (x, y, z). With an `n` of 0, that id may be any thread's.
FR_COLD void fr_assertion_failed(FrReport* report, const FrWord* block, u32 site, u64 x, u64 y,
                                 u64 z, u32 n) {
  const u32* const size = ((const FrLaunch*)block)->group;
  const u32 row = n / size[0];
  fr_fault_in_thread(report, block, site, 1, 1, x + n % size[0], y + row % size[1],
                     z + row / size[1]);
}

// The lanes of `active` that should call `fr_print`. Once the log is full none should, and the
// whole gang is counted with one atomic operation.
FR_OUTLINE u32 fr_printing_lanes(FrReport* report, u32 active) {
  if (!fr_log_is_full(report)) return active;
  fr_count_dropped(report, __builtin_popcount(active));
  return 0;
}

// Storage for `name[count]` until the entry returns. The asm pretends to write the elements.
// Without it, the compiler could treat an uninitialised element as undefined, and drop a check on
// its value.
#define FR_ON_STACK(T, name, count)           \
  T name[count] __attribute__((aligned(64))); \
  __asm__("" : "=m"(name))
#define FR_ON_HEAP(T, name, count)                                                                 \
  void* name##_block __attribute__((cleanup(fr_free))) = __builtin_malloc(sizeof(T[count]) + 128); \
  if (!name##_block)                                                                               \
    return (void)fr_fault(fr_report, fr_block, FR_NO_MEMORY, 0, sizeof(T[count]));                 \
  T* const name = (T*)((u64)name##_block + 127 & -128ull);                                         \
  __asm__("" : "=m"(*(T(*)[count])name))
#define FR_NO_MEMORY (~0u)  // Fault::kNoMemory
FR_INLINE void fr_free(void** block) { __builtin_free(*block); }

#define FR_CHECKS(S, U)                                                                         \
  /* The lanes where `base + lane < limit`. Reports the first active lane that fails. */        \
  FR_OUTLINE u32 fr_check_lanes_##U(FrReport* report, const FrWord* block, u32 site, U base,    \
                                    U limit, u32 active) {                                      \
    const u32 ok = fr_below_##U(base, limit);                                                   \
    if (active & ~ok) fr_fault(report, block, site, base + fr_first_lane(active & ~ok), limit); \
    return ok;                                                                                  \
  }                                                                                             \
  /* Whether `first + k * (second - first) < limit` for each k below `trips`. */                \
  FR_INLINE bool fr_stays_below_##U(U first, U second, u64 trips, U limit) {                    \
    const unsigned __int128 last = first + (__int128)(S)(second - first) * (trips - 1);         \
    return trips == 0 || (first < limit && last < limit);                                       \
  }
FR_CHECKS(i32, u32)
FR_CHECKS(i64, u64)
