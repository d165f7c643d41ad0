// Loads, stores and atomics for generated C, one native vector at a time.
//
// An element of type T travels in C, which is at least 32 bits wide. A lane that is not in `lanes`
// touches no memory, and reads as 0.

// Widening and narrowing

#if FR_AVX512 && FR_HINT
#define FR_WIDEN(op, E, x) __builtin_ia32_pmov##op##512_mask((FR_VECTOR(E, 16))(x), (vi32){0}, -1)
#define FR_WIDEN_8(sign, x) FR_WIDEN(sign##bd, char, x)
#define FR_WIDEN_16(sign, x) FR_WIDEN(sign##wd, short, x)
#define FR_NARROW_8(x) __builtin_ia32_pmovdb512_mask((vi32)(x), (FR_VECTOR(char, 16)){0}, -1)
#define FR_NARROW_16(x) __builtin_ia32_pmovdw512_mask((vi32)(x), (vi16){0}, -1)
#else
#if FR_AVX2 && FR_HINT
#define FR_WIDEN_8(sign, x) \
  __builtin_ia32_pmov##sign##bd256((FR_VECTOR(char, 16))(FR_VECTOR(u64, 2)){(u64)(x)})
#define FR_WIDEN_16(sign, x) __builtin_ia32_pmov##sign##wd256((vi16)(x))
#elif FR_NEON && FR_HINT
#define FR_EXTEND_sx "sxtl"
#define FR_EXTEND_zx "uxtl"
#define FR_EXTEND(sign, shapes, x)                          \
  ({                                                        \
    vi32 wide;                                              \
    __asm__(FR_EXTEND_##sign shapes : "=w"(wide) : "w"(x)); \
    wide;                                                   \
  })
#define FR_WIDEN_16(sign, x) FR_EXTEND(sign, " %0.4s, %1.4h", x)
#define FR_WIDEN_8(sign, x) FR_WIDEN_16(sign, FR_EXTEND(sign, " %0.8h, %1.8b", (u32)(x)))
#else
#define FR_WIDEN_8(sign, x) FR_CONVERT(x, vi32)
#define FR_WIDEN_16(sign, x) FR_CONVERT(x, vi32)
#endif
#define FR_NARROW_8(x) FR_CONVERT(FR_CONVERT(x, vi16), vi8)
#define FR_NARROW_16(x) FR_CONVERT(x, vi16)
#endif
#define FR_WIDEN_32(sign, x) x
#define FR_WIDEN_64(sign, x) x
#define FR_NARROW_32(x) x
#define FR_NARROW_64(x) x

// Consecutive elements, some lanes only

#if FR_AVX512
#define FR_LOAD_SOME(T, BITS, p, lanes, x) \
  if (BITS < 64) {                         \
    FR_LOAD_##BITS(p, lanes, x);           \
  } else
#define FR_STORE_SOME(T, BITS, p, lanes, x) \
  if (BITS < 64) {                          \
    FR_STORE_##BITS(p, lanes, x);           \
  } else
#define FR_MASKED_LOAD(op, E, p, lanes, x) \
  x = (__typeof__(x))__builtin_ia32_loaddqu##op##_mask((const void*)p, (FR_VECTOR(E, 16)){0}, lanes)
#define FR_MASKED_STORE(op, E, p, lanes, x) \
  __builtin_ia32_storedqu##op##_mask((void*)p, (FR_VECTOR(E, 16))x, lanes)
#define FR_LOAD_8(...) FR_MASKED_LOAD(qi128, char, __VA_ARGS__)
#define FR_LOAD_16(...) FR_MASKED_LOAD(hi256, short, __VA_ARGS__)
#define FR_LOAD_32(...) FR_MASKED_LOAD(si512, int, __VA_ARGS__)
#define FR_LOAD_64(...)
#define FR_STORE_8(...) FR_MASKED_STORE(qi128, char, __VA_ARGS__)
#define FR_STORE_16(...) FR_MASKED_STORE(hi256, short, __VA_ARGS__)
#define FR_STORE_32(...) FR_MASKED_STORE(si512, int, __VA_ARGS__)
#define FR_STORE_64(...)
#else
#define FR_LOAD_SOME(T, BITS, p, lanes, x) \
  if (lanes == FR_FULL) {                  \
    x = *(const unaligned_##T*)p;          \
  } else
#define FR_STORE_SOME(T, BITS, p, lanes, x) \
  if (lanes == FR_FULL) {                   \
    *(unaligned_##T*)p = x;                 \
  } else
#endif

#define FR_FOR_LANES(l, lanes) \
  for (u32 rest = (lanes), l; rest && (l = fr_first_lane(rest), 1); rest &= rest - 1)
#define FR_IOTA ((vindex){FR_EACH(FR_FROM, 0)})

// Whether every lane is active, and lane l has index `at[0] + l * stride`.
FR_INLINE bool fr_steps_by(vindex at, u32 lanes, int stride) {
  const vindex off = at - FR_IOTA * stride - at[0];
  return (lanes & fr_bits(FR_CONVERT(off | off >> 8 * FR_WIDE_INDEX * 4, vi32) == 0)) == FR_FULL;
}

// When each thread moves n consecutive words and the threads' runs adjoin, the gang moves one block
// of memory and transposes it: log2(n) rounds of splitting even words from odd, or of merging them.

#define FR_ALTERNATE(lane, first) (2 * (lane) + (first))
#define FR_MERGED(lane, half) ((lane) / 2 + (lane) % 2 * FR_V + (half) * FR_V / 2)

FR_INLINE void fr_transpose(vu32* words, int n, bool split) {
  FR_UNROLL for (int round = 0; round < __builtin_ctz(n); ++round) {
    vu32 next[16];
    FR_UNROLL for (int j = 0; j < n / 2; ++j) {
      if (split) {
        next[j] = FR_SHUFFLE(words[2 * j], words[2 * j + 1], FR_ALTERNATE, 0);
        next[j + n / 2] = FR_SHUFFLE(words[2 * j], words[2 * j + 1], FR_ALTERNATE, 1);
      } else {
        next[2 * j] = FR_SHUFFLE(words[j], words[j + n / 2], FR_MERGED, 0);
        next[2 * j + 1] = FR_SHUFFLE(words[j], words[j + n / 2], FR_MERGED, 1);
      }
    }
    FR_UNROLL for (int j = 0; j < n; ++j) words[j] = next[j];
  }
}

// The emitter instantiates this for each element type that a kernel has.
#define FR_MEMORY(T, C, BITS)                                                               \
  FR_INLINE v##C fr_load_##T(const T* p) { return fr_widen_##T(*(const unaligned_##T*)p); } \
  FR_INLINE void fr_store_##T(T* p, v##C x) { *(unaligned_##T*)p = fr_narrow_##T(x); }      \
                                                                                            \
  FR_OUTLINE v##C fr_pick_##T(const T* p, vindex at, u32 lanes) {                           \
    v##C x = {0};                                                                           \
    if (lanes == FR_FULL) {                                                                 \
      FR_UNROLL for (int l = 0; l < FR_V; ++l) x[l] = p[at[l]];                             \
      return x;                                                                             \
    }                                                                                       \
    FR_FOR_LANES(l, lanes) x[l] = p[at[l]];                                                 \
    return x;                                                                               \
  }                                                                                         \
  FR_OUTLINE void fr_place_##T(T* p, vindex at, v##C x, u32 lanes) {                        \
    if (lanes == FR_FULL) {                                                                 \
      FR_UNROLL for (int l = 0; l < FR_V; ++l) p[at[l]] = x[l];                             \
      return;                                                                               \
    }                                                                                       \
    FR_FOR_LANES(l, lanes) p[at[l]] = x[l];                                                 \
  }                                                                                         \
                                                                                            \
  FR_MASKED v##C fr_load_some_##T(const T* p, u32 lanes) {                                  \
    v##T x;                                                                                 \
    FR_LOAD_SOME(T, BITS, p, lanes, x) return fr_pick_##T(p, FR_IOTA, lanes);               \
    return fr_widen_##T(x);                                                                 \
  }                                                                                         \
  FR_MASKED void fr_store_some_##T(T* p, v##C x, u32 lanes) {                               \
    FR_STORE_SOME(T, BITS, p, lanes, fr_narrow_##T(x)) fr_place_##T(p, FR_IOTA, x, lanes);  \
  }                                                                                         \
                                                                                            \
  FR_GATHER v##C fr_gather_##T(const T* p, vindex at, u32 lanes) {                          \
    if (fr_steps_by(at, lanes, 1)) return fr_load_##T(p + at[0]);                           \
    return fr_steps_by(at, lanes, 0) ? fr_splat_##C(p[at[0]]) : fr_pick_##T(p, at, lanes);  \
  }                                                                                         \
  FR_GATHER void fr_scatter_##T(T* p, vindex at, v##C x, u32 lanes) {                       \
    fr_steps_by(at, lanes, 1) ? fr_store_##T(p + at[0], x) : fr_place_##T(p, at, x, lanes); \
  }                                                                                         \
                                                                                            \
  FR_OUTLINE void fr_pick_runs_##T(v##C* x, const T* p, vindex at, u32 lanes, int n) {      \
    for (int j = 0; j < n; ++j) x[j] = fr_pick_##T(p + j, at, lanes);                       \
  }                                                                                         \
  FR_OUTLINE void fr_place_runs_##T(T* p, vindex at, const v##C* x, u32 lanes, int n) {     \
    FR_FOR_LANES(l, lanes) for (int j = 0; j < n; ++j) p[at[l] + j] = x[j][l];              \
  }

// Runs of n elements, for types of at most 32 bits where a run fills whole words.
#define FR_RUNS(T, C, BITS)                                                                  \
  FR_INLINE void fr_load_runs_##T(v##C* x, const T* p, int n) {                              \
    enum { kPacked = 32 / BITS };                                                            \
    vu32 words[16];                                                                          \
    FR_UNROLL for (int j = 0; j < n / kPacked; ++j) words[j] = ((const unaligned_u32*)p)[j]; \
    fr_transpose(words, n / kPacked, true);                                                  \
    FR_UNROLL for (int j = 0; j < n; ++j) {                                                  \
      const vu32 top = words[j / kPacked] << (32 - BITS * (j % kPacked + 1));                \
      x[j] = (T) - 1 < 0 ? (v##C)((vi32)top >> (32 - BITS)) : (v##C)(top >> (32 - BITS));    \
    }                                                                                        \
  }                                                                                          \
  FR_INLINE void fr_store_runs_##T(T* p, const v##C* x, int n) {                             \
    enum { kPacked = 32 / BITS };                                                            \
    vu32 words[16];                                                                          \
    FR_UNROLL for (int j = 0; j < n; ++j) {                                                  \
      const vu32 field = ((vu32)x[j] & ~0u >> (32 - BITS)) << BITS * (j % kPacked);          \
      words[j / kPacked] = j % kPacked ? words[j / kPacked] | field : field;                 \
    }                                                                                        \
    fr_transpose(words, n / kPacked, false);                                                 \
    FR_UNROLL for (int j = 0; j < n / kPacked; ++j)((unaligned_u32*)p)[j] = words[j];        \
  }

#define FR_ELEMENT(T, C, BITS, sign)                                             \
  FR_INLINE v##C fr_widen_##T(v##T x) { return (v##C)FR_WIDEN_##BITS(sign, x); } \
  FR_INLINE v##T fr_narrow_##T(v##C x) { return (v##T)FR_NARROW_##BITS(x); }
FR_ELEMENT(i8, i32, 8, sx)
FR_ELEMENT(u8, u32, 8, zx)
FR_ELEMENT(i16, i32, 16, sx)
FR_ELEMENT(u16, u32, 16, zx)
FR_ELEMENT(i32, i32, 32, sx)
FR_ELEMENT(u32, u32, 32, zx)
FR_ELEMENT(f32, f32, 32, zx)
FR_ELEMENT(i64, i64, 64, sx)
FR_ELEMENT(u64, u64, 64, zx)

// Atomics go lane by lane, and neighbours with one index share one exchange. One worker runs a
// whole workgroup, so shared memory needs no locked instruction.

#define FR_ATOMIC(NAME, T, UPDATED)                                                           \
  FR_OUTLINE v##T fr_atomic_##NAME##_##T(T* p, vindex at, u32 lanes, bool global, v##T first, \
                                         v##T last) {                                         \
    v##T olds = {0};                                                                          \
    for (u32 rest; lanes; lanes = rest) {                                                     \
      const FrIndex index = at[fr_first_lane(lanes)];                                         \
      T seen, old;                                                                            \
      __atomic_load(p + index, &seen, __ATOMIC_RELAXED);                                      \
      do {                                                                                    \
        old = seen, rest = lanes;                                                             \
        for (int l; rest && at[l = fr_first_lane(rest)] == index; rest &= rest - 1) {         \
          const T x = first[l], y = last[l];                                                  \
          olds[l] = old;                                                                      \
          old = UPDATED;                                                                      \
        }                                                                                     \
      } while (global && __builtin_memcmp(&old, &seen, sizeof old) &&                         \
               !__atomic_compare_exchange(p + index, &seen, &old, true, __ATOMIC_RELAXED,     \
                                          __ATOMIC_RELAXED));                                 \
      if (!global) p[index] = old;                                                            \
    }                                                                                         \
    return olds;                                                                              \
  }
#define FR_ATOMIC_ADD(T) FR_ATOMIC(add, T, old + x)
#define FR_ATOMIC_MIN(T) FR_ATOMIC(min, T, x < old ? x : old)
#define FR_ATOMIC_MAX(T) FR_ATOMIC(max, T, x > old ? x : old)
#define FR_ATOMIC_CAS(T) FR_ATOMIC(cas, T, old == x ? y : old)
