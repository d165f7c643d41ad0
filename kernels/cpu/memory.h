// Loads, stores and atomics for generated C, one native vector at a time.
//
// In the macros, T is an element's type in memory, BITS is its width, and C is its type in a
// register, which is at least 32 bits wide. `at` has each lane's index, and `lanes` is a mask. A
// lane that is not in the mask touches no memory, and reads as 0.

// Widening from T to C, and narrowing back

// The x86 builtins take 8-bit elements as 16 plain chars.
typedef FR_VECTOR(char, 16) FrChars;

// A widening is one instruction, or two for 8 bits on NEON, but gcc may compile FR_CONVERT to more.
// The AVX-512 builtins all take a merge source and a mask, which here selects every lane.
#if FR_AVX512 && FR_HINT
FR_INLINE vi32 fr_widen_i8(vi8 x) {  // vpmovsxbd
  return __builtin_ia32_pmovsxbd512_mask((FrChars)x, (vi32){0}, FR_FULL);
}
FR_INLINE vu32 fr_widen_u8(vu8 x) {  // vpmovzxbd
  return (vu32)__builtin_ia32_pmovzxbd512_mask((FrChars)x, (vi32){0}, FR_FULL);
}
FR_INLINE vi32 fr_widen_i16(vi16 x) {  // vpmovsxwd
  return __builtin_ia32_pmovsxwd512_mask(x, (vi32){0}, FR_FULL);
}
FR_INLINE vu32 fr_widen_u16(vu16 x) {  // vpmovzxwd
  return (vu32)__builtin_ia32_pmovzxwd512_mask((vi16)x, (vi32){0}, FR_FULL);
}
#elif FR_AVX2 && FR_HINT
// vpmovsxbd and vpmovzxbd read their 8 bytes from the low half of a 16-byte register.
#define FR_IN_LOW_HALF(x) ((FrChars)(FR_VECTOR(u64, 2)){(u64)(x)})
FR_INLINE vi32 fr_widen_i8(vi8 x) { return __builtin_ia32_pmovsxbd256(FR_IN_LOW_HALF(x)); }
FR_INLINE vu32 fr_widen_u8(vu8 x) { return (vu32)__builtin_ia32_pmovzxbd256(FR_IN_LOW_HALF(x)); }
FR_INLINE vi32 fr_widen_i16(vi16 x) { return __builtin_ia32_pmovsxwd256(x); }
FR_INLINE vu32 fr_widen_u16(vu16 x) { return (vu32)__builtin_ia32_pmovzxwd256((vi16)x); }
#elif FR_NEON && FR_HINT
// sxtl and uxtl double the width of the elements in a register's low half.
#define FR_EXTEND(instruction, x)               \
  ({                                            \
    vi32 wide;                                  \
    __asm__(instruction : "=w"(wide) : "w"(x)); \
    wide;                                       \
  })
FR_INLINE vi32 fr_widen_i8(vi8 x) {
  return FR_EXTEND("sxtl %0.4s, %1.4h", FR_EXTEND("sxtl %0.8h, %1.8b", (u32)x));
}
FR_INLINE vu32 fr_widen_u8(vu8 x) {
  return (vu32)FR_EXTEND("uxtl %0.4s, %1.4h", FR_EXTEND("uxtl %0.8h, %1.8b", (u32)x));
}
FR_INLINE vi32 fr_widen_i16(vi16 x) { return FR_EXTEND("sxtl %0.4s, %1.4h", x); }
FR_INLINE vu32 fr_widen_u16(vu16 x) { return (vu32)FR_EXTEND("uxtl %0.4s, %1.4h", x); }
#else
FR_INLINE vi32 fr_widen_i8(vi8 x) { return FR_CONVERT(x, vi32); }
FR_INLINE vu32 fr_widen_u8(vu8 x) { return (vu32)FR_CONVERT(x, vi32); }
FR_INLINE vi32 fr_widen_i16(vi16 x) { return FR_CONVERT(x, vi32); }
FR_INLINE vu32 fr_widen_u16(vu16 x) { return (vu32)FR_CONVERT(x, vi32); }
#endif

#if FR_AVX512 && FR_HINT  // vpmovdb and vpmovdw truncate in one instruction
#define FR_LOW_8_BITS(x) __builtin_ia32_pmovdb512_mask((vi32)(x), (FrChars){0}, FR_FULL)
#define FR_LOW_16_BITS(x) __builtin_ia32_pmovdw512_mask((vi32)(x), (vi16){0}, FR_FULL)
#else
#define FR_LOW_8_BITS(x) FR_CONVERT(FR_CONVERT(x, vi16), vi8)
#define FR_LOW_16_BITS(x) FR_CONVERT(x, vi16)
#endif
FR_INLINE vi8 fr_narrow_i8(vi32 x) { return (vi8)FR_LOW_8_BITS(x); }
FR_INLINE vu8 fr_narrow_u8(vu32 x) { return (vu8)FR_LOW_8_BITS(x); }
FR_INLINE vi16 fr_narrow_i16(vi32 x) { return (vi16)FR_LOW_16_BITS(x); }
FR_INLINE vu16 fr_narrow_u16(vu32 x) { return (vu16)FR_LOW_16_BITS(x); }

#define FR_SAME_IN_REGISTERS(T)                     \
  FR_INLINE v##T fr_widen_##T(v##T x) { return x; } \
  FR_INLINE v##T fr_narrow_##T(v##T x) { return x; }
FR_SAME_IN_REGISTERS(i32)
FR_SAME_IN_REGISTERS(u32)
FR_SAME_IN_REGISTERS(f32)
FR_SAME_IN_REGISTERS(i64)
FR_SAME_IN_REGISTERS(u64)

// Consecutive elements under a mask
//
// FR_MOVES_AT_ONCE says whether a vector instruction can move exactly the lanes in the mask. If so,
// FR_LOAD_AT_ONCE gives the vector, and FR_STORE_AT_ONCE stores it. If not, the caller goes lane by
// lane.

#if FR_AVX512
// vmovdqu8, vmovdqu16 and vmovdqu32 take a mask register, and never fault on a lane that is masked
// off. Sixteen 64-bit lanes do not fit one register, so they always go lane by lane.
#define FR_MOVES_AT_ONCE(BITS, lanes) (BITS < 64)
#define FR_LOAD_AT_ONCE(T, BITS, p, lanes) ((v##T)fr_masked_load_##BITS(p, lanes))
#define FR_STORE_AT_ONCE(T, BITS, p, lanes, x) fr_masked_store_##BITS(p, lanes, (vi##BITS)(x))
FR_INLINE vi8 fr_masked_load_8(const void* p, u32 lanes) {
  return (vi8)__builtin_ia32_loaddquqi128_mask(p, (FrChars){0}, lanes);
}
FR_INLINE vi16 fr_masked_load_16(const void* p, u32 lanes) {
  return __builtin_ia32_loaddquhi256_mask(p, (vi16){0}, lanes);
}
FR_INLINE vi32 fr_masked_load_32(const void* p, u32 lanes) {
  return __builtin_ia32_loaddqusi512_mask(p, (vi32){0}, lanes);
}
FR_INLINE void fr_masked_store_8(void* p, u32 lanes, vi8 x) {
  __builtin_ia32_storedquqi128_mask(p, (FrChars)x, lanes);
}
FR_INLINE void fr_masked_store_16(void* p, u32 lanes, vi16 x) {
  __builtin_ia32_storedquhi256_mask(p, x, lanes);
}
FR_INLINE void fr_masked_store_32(void* p, u32 lanes, vi32 x) {
  __builtin_ia32_storedqusi512_mask(p, x, lanes);
}
// Never called. They let the dead branch for 64 bits compile.
FR_INLINE vi64 fr_masked_load_64(const void* p, u32 lanes) { __builtin_trap(); }
FR_INLINE void fr_masked_store_64(void* p, u32 lanes, vi64 x) { __builtin_trap(); }
#else
// A plain unaligned move, which serves only if the mask has every lane.
#define FR_MOVES_AT_ONCE(BITS, lanes) (lanes == FR_FULL)
#define FR_LOAD_AT_ONCE(T, BITS, p, lanes) (*(const unaligned_##T*)p)
#define FR_STORE_AT_ONCE(T, BITS, p, lanes, x) (*(unaligned_##T*)p = (x))
#endif

// Indices

// A loop in which `l` is each lane of the mask in turn. `rest &= rest - 1` clears the lowest bit.
#define FR_FOR_LANES(l, lanes) \
  for (u32 rest = (lanes), l; rest && (l = fr_first_lane(rest), true); rest &= rest - 1)
#define FR_IOTA ((vindex){FR_EACH(FR_FROM, 0)})  // 0, 1, 2, ...

// Whether every lane is active, and lane l has index `at[0] + l * stride`.
FR_INLINE bool fr_steps_by(vindex at, u32 lanes, int stride) {
  const vindex error = at - FR_IOTA * stride - at[0];
  // A 64-bit lane is zero if the OR of its halves is, and 32-bit lanes are quicker to compare.
  enum { kHighHalf = FR_WIDE_INDEX ? 32 : 0 };
  return (lanes & fr_bits(FR_CONVERT(error | error >> kHighHalf, vi32) == 0)) == FR_FULL;
}

// Loads and stores. The emitter instantiates FR_MEMORY for each element type that a kernel
// accesses.
//
//   fr_load, fr_store            consecutive elements, in every lane
//   fr_load_some, fr_store_some  consecutive elements, under a mask
//   fr_pick, fr_place            any indices, lane by lane
//   fr_gather, fr_scatter        any indices, with a fast path if they turn out to be consecutive
//                                or, for a gather, all equal
//   fr_pick_runs, fr_place_runs  a run of n consecutive elements for each lane, lane by lane; x[j]
//                                has element j of every lane's run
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
    if (FR_MOVES_AT_ONCE(BITS, lanes)) {                                                    \
      x = FR_LOAD_AT_ONCE(T, BITS, p, lanes);                                               \
    } else {                                                                                \
      return fr_pick_##T(p, FR_IOTA, lanes);                                                \
    }                                                                                       \
    return fr_widen_##T(x);                                                                 \
  }                                                                                         \
  FR_MASKED void fr_store_some_##T(T* p, v##C x, u32 lanes) {                               \
    if (FR_MOVES_AT_ONCE(BITS, lanes)) {                                                    \
      FR_STORE_AT_ONCE(T, BITS, p, lanes, fr_narrow_##T(x));                                \
    } else {                                                                                \
      fr_place_##T(p, FR_IOTA, x, lanes);                                                   \
    }                                                                                       \
  }                                                                                         \
                                                                                            \
  FR_GATHER v##C fr_gather_##T(const T* p, vindex at, u32 lanes) {                          \
    if (fr_steps_by(at, lanes, 1)) return fr_load_##T(p + at[0]);                           \
    return fr_steps_by(at, lanes, 0) ? fr_splat_##C(p[at[0]]) : fr_pick_##T(p, at, lanes);  \
  }                                                                                         \
  FR_GATHER void fr_scatter_##T(T* p, vindex at, v##C x, u32 lanes) {                       \
    if (fr_steps_by(at, lanes, 1)) {                                                        \
      fr_store_##T(p + at[0], x);                                                           \
    } else {                                                                                \
      fr_place_##T(p, at, x, lanes);                                                        \
    }                                                                                       \
  }                                                                                         \
                                                                                            \
  FR_OUTLINE void fr_pick_runs_##T(v##C* x, const T* p, vindex at, u32 lanes, int n) {      \
    for (int j = 0; j < n; ++j) x[j] = fr_pick_##T(p + j, at, lanes);                       \
  }                                                                                         \
  FR_OUTLINE void fr_place_runs_##T(T* p, vindex at, const v##C* x, u32 lanes, int n) {     \
    FR_FOR_LANES(l, lanes) for (int j = 0; j < n; ++j) p[at[l] + j] = x[j][l];              \
  }

// A flat array over a view whose rows are contiguous
//
// `words` are the view's strides in the argument block, which its extents and their reciprocals
// follow. `number` counts the view's elements in C order.

typedef struct {
  u32 first, length;  // the number of its first element, and how many it has
  i64 shift;          // an element's offset, less its number
} FrRow;

// A negative number, which an inactive lane may have, gives an empty row.
FR_INLINE FrRow fr_row_of(const FrWord* words, int axes, u32 number) {
  if (FR_RARELY((i32)number < 0)) return (FrRow){0};
  FrRow row = {0};
  u32 rest = number, start = 0;
  FR_UNROLL for (int axis = axes - 1; axis > 0; --axis) {
    const FrWord* divisor = words + axes + 2 * (axis - 1);
    const u32 extent = divisor[0], outer = rest * (u64)(u32)divisor[1] >> 32 >> (divisor[1] >> 32);
    if (axis == axes - 1) {
      row.first = outer * extent, row.length = extent;
    } else {
      start += (rest - outer * extent) * (u32)words[axis];
    }
    rest = outer;
  }
  row.shift = (i64)(start + rest * (u32)words[0]) - row.first;
  return row;
}

// Whether the gang's elements from `number` on lie in one row, which is then `*row`. Most gangs are
// in the same row as the gang before them.
FR_INLINE bool fr_gang_in_row(FrRow* row, const FrWord* words, int axes, u32 number) {
  if (FR_LIKELY((u64)(number - row->first) + FR_GANG <= row->length)) return true;
  *row = fr_row_of(words, axes, number);
  return (u64)(number - row->first) + FR_GANG <= row->length;
}

// Removes from `lanes` those that lie in the same row as the first, and returns them. Lane l is
// element `number + l`, and for these lanes it lies at `*offset + l`.
FR_INLINE u32 fr_take_row(const FrWord* words, int axes, u32 number, u32* lanes, i64* offset) {
  const u32 first = fr_first_lane(*lanes);
  const FrRow row = fr_row_of(words, axes, number + first);
  // This takes the first lane even if its row is empty, so that a caller's loop ends.
  const u32 more = row.first + row.length - (number + first) - 1;
  const u32 taken = *lanes & ((2u << (more < FR_V ? more : FR_V)) - 1) << first;
  *lanes ^= taken;
  *offset = row.shift + (i32)number;
  return taken;
}

// A load and a store whose lanes may lie in several rows: one masked access for each row.
#define FR_ROWS(T, C, BITS)                                                                  \
  FR_OUTLINE v##C fr_load_rows_##T(const T* p, const FrWord* words, int axes, u32 number,    \
                                   u32 lanes) {                                              \
    v##C x = {0};                                                                            \
    for (i64 offset; lanes;) {                                                               \
      const u32 row = fr_take_row(words, axes, number, &lanes, &offset);                     \
      x = fr_select_##C(fr_lanes(row), fr_load_some_##T(p + offset, row), x);                \
    }                                                                                        \
    return x;                                                                                \
  }                                                                                          \
  FR_OUTLINE void fr_store_rows_##T(T* p, const FrWord* words, int axes, u32 number, v##C x, \
                                    u32 lanes) {                                             \
    for (i64 offset; lanes;) {                                                               \
      const u32 row = fr_take_row(words, axes, number, &lanes, &offset);                     \
      fr_store_some_##T(p + offset, x, row);                                                 \
    }                                                                                        \
  }

// Runs that adjoin
//
// If each lane's run starts where that of the lane before ends, the runs form one block of memory.
// The gang then moves the block with whole-vector accesses, and transposes it in registers.

enum {
  kFrWordBits = 32,     // the transposition moves u32 words
  kFrMaxRunWords = 16,  // a run has at most 16 elements, of at most one word each
};

// Shuffle patterns over two vectors, whose lanes are numbered from 0 to 2 * FR_V - 1.
// The even lanes if `first` is 0, and the odd lanes if it is 1.
#define FR_ALTERNATE(lane, first) (2 * (lane) + (first))
// The two vectors' low halves interleaved if `half` is 0, and their high halves if it is 1.
#define FR_MERGED(lane, half) ((lane) / 2 + (lane) % 2 * FR_V + (half) * FR_V / 2)

// With `split`, turns n vectors in memory order into vectors in which words[j] has word j of every
// lane's run, by log2(n) rounds of separating even words from odd. Without, does the reverse.
FR_INLINE void fr_transpose(vu32* words, int n, bool split) {
  FR_UNROLL for (int round = 0; round < __builtin_ctz(n); ++round) {
    vu32 next[kFrMaxRunWords];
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

#define FR_IS_SIGNED(T) ((T)(-1) < 0)

// For types of at most 32 bits, and runs of n elements that fill whole words. A narrow element is
// loaded by shifting it to the top of its word and back down, which extends it with its sign or
// with zeros.
#define FR_RUNS(T, C, BITS)                                                                   \
  FR_INLINE void fr_load_runs_##T(v##C* x, const T* p, int n) {                               \
    enum { kPerWord = kFrWordBits / BITS, kOtherBits = kFrWordBits - BITS };                  \
    vu32 words[kFrMaxRunWords];                                                               \
    FR_UNROLL for (int j = 0; j < n / kPerWord; ++j) words[j] = ((const unaligned_u32*)p)[j]; \
    fr_transpose(words, n / kPerWord, true);                                                  \
    FR_UNROLL for (int j = 0; j < n; ++j) {                                                   \
      const vu32 top = words[j / kPerWord] << (kFrWordBits - BITS * (j % kPerWord + 1));      \
      x[j] = FR_IS_SIGNED(T) ? (v##C)((vi32)top >> kOtherBits) : (v##C)(top >> kOtherBits);   \
    }                                                                                         \
  }                                                                                           \
  FR_INLINE void fr_store_runs_##T(T* p, const v##C* x, int n) {                              \
    enum { kPerWord = kFrWordBits / BITS, kOtherBits = kFrWordBits - BITS };                  \
    vu32 words[kFrMaxRunWords];                                                               \
    FR_UNROLL for (int j = 0; j < n; ++j) {                                                   \
      const vu32 field = ((vu32)x[j] & (~0u >> kOtherBits)) << (BITS * (j % kPerWord));       \
      words[j / kPerWord] = j % kPerWord ? words[j / kPerWord] | field : field;               \
    }                                                                                         \
    fr_transpose(words, n / kPerWord, false);                                                 \
    FR_UNROLL for (int j = 0; j < n / kPerWord; ++j) { ((unaligned_u32*)p)[j] = words[j]; }   \
  }

// Atomics
//
// They go lane by lane, and return each lane's old value. Successive active lanes with the same
// index are combined into one compare-and-swap, which is skipped if it would change nothing. One
// worker runs a whole workgroup, so only `global` memory needs that locked instruction.
//
// UPDATED is an element's new value, from `old` and the lane's operands: x from `first`, and y from
// `last`.

#define FR_ATOMIC(NAME, T, UPDATED)                                                           \
  FR_OUTLINE v##T fr_atomic_##NAME##_##T(T* p, vindex at, u32 lanes, bool global, v##T first, \
                                         v##T last) {                                         \
    v##T olds = {0};                                                                          \
    for (u32 rest; lanes; lanes = rest) {                                                     \
      const FrIndex index = at[fr_first_lane(lanes)];                                         \
      T seen, old;                                                                            \
      __atomic_load(p + index, &seen, __ATOMIC_RELAXED);                                      \
      do {                                                                                    \
        old = seen;                                                                           \
        rest = lanes;                                                                         \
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
