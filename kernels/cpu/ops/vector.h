// Native-width vectors for the tuned kernels, in the vector extensions of gcc and clang.
//
// Instructions that the compilers do not generate by themselves are written in assembly, because
// including immintrin.h would take longer than compiling a kernel. ops/_tuned.py pastes this file
// before each kernel's source, after a #define for each of the kernel's types and options.

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define LANES 16
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODDS 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#define ZIP_LOWS 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGHS 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__) && defined(__F16C__)
#define LANES 8
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14
#define ODDS 1, 3, 5, 7, 9, 11, 13, 15
#define ZIP_LOWS 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGHS 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LANES 4
#define EVENS 0, 2, 4, 6
#define ODDS 1, 3, 5, 7
#define ZIP_LOWS 0, 4, 1, 5
#define ZIP_HIGHS 2, 6, 3, 7
#endif

#define LANE_INDEX ((Ints){EVENS} / 2)  // {0, 1, 2, ...}
#define LOWEST (-__FLT_MAX__)           // starts a running maximum; -inf would make `max - max` NaN
#define RUN 32  // a long sum adds this many terms with no compensation, and then calls `carry`

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, unused))
#define UNROLL _Pragma("GCC unroll 32")
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define VECTOR(type) type __attribute__((vector_size(LANES * sizeof(type))))

// Reads or writes a vector at any address, whatever type the memory has.
#define AT(type, address) \
  (((struct __attribute__((packed, may_alias)) { type value; }*)(address))->value)

typedef VECTOR(float) Floats;
typedef VECTOR(int) Ints;
typedef VECTOR(unsigned) Words;
typedef VECTOR(unsigned short) Halves;
typedef VECTOR(signed char) Bytes;

#ifdef __clang__
#define SHUFFLE(a, b, order) __builtin_shufflevector(a, b, order)
#else
#define SHUFFLE(a, b, order) __builtin_shuffle(a, b, (Ints){order})
#endif

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE int size_of(int type) { return type == F32 ? 4 : type == F16 || type == BF16 ? 2 : 1; }
INLINE Floats splat(float x) { return x - (Floats){0}; }  // adding 0 would turn -0 into +0
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
INLINE Words pick(Ints mask, Words a, Words b) { return (a & (Words)mask) | (b & ~(Words)mask); }

// The maximum of each lane. The result is `b` where either operand is NaN.
INLINE Floats larger(Floats a, Floats b) {
#if LANES > 4
  __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
#else
  return (Floats)pick(a > b, (Words)a, (Words)b);
#endif
}

// a * b + c, fused if the target has FMA. Only this function fuses, so results do not depend on the
// compiler's -ffp-contract.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if !defined(__FMA__) && !defined(__aarch64__)
  return a * b + c;
#elif __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#elif LANES == 16
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif LANES == 8
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(__aarch64__)
  __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return a * b + c;
#endif
}

// `*sum = multiply_add(a, b, *sum)`, for a tile that needs every register. gcc would reorder such a
// tile's instructions, and then either spill its sums or load its operands again for each use.
INLINE void accumulate(Floats* sum, Floats a, Floats b) {
#if defined(__FMA__) && !defined(__clang__)
  Floats value = *sum;
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
  *sum = value;
#else
  *sum = multiply_add(a, b, *sum);
#endif
}

// A step of Kahan summation: adds `part` to `total`, and leaves in `part` the rounding error of
// that addition. The next partial sum starts from the error, so the total's error does not grow
// with the number of terms.
INLINE void carry(Floats* total, Floats* part) {
  const Floats moved = *total + *part;
  const Ints finite = moved - moved == 0;
  *part = (Floats)((Words)(*part - (moved - *total)) & (Words)finite);
  *total = moved;
}

// Loads LANES bytes, and sign-extends each to 32 bits.
INLINE Ints widen_bytes(const void* p) {
#if LANES > 4
  Ints wide;
  __asm__("vpmovsxbd %1, %0" : "=v"(wide) : "m"(AT(Bytes, p)));
  return wide;
#elif defined(__aarch64__)
  Ints wide;
  __asm__("sxtl %0.8h, %1.8b\nsxtl %0.4s, %0.4h" : "=w"(wide) : "w"(AT(float, p)));
  return wide;
#else
  return __builtin_convertvector(AT(Bytes, p), Ints);
#endif
}

// Loads LANES 16-bit elements, and zero-extends each to 32 bits.
INLINE Words widen_halves(const void* p) {
#if LANES > 4
  Words wide;
  __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "m"(AT(Halves, p)));
  return wide;
#else
  return __builtin_convertvector(AT(Halves, p), Words);
#endif
}

INLINE Floats load_f16(const void* p) {
  Floats wide;
#if LANES > 4
  __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "m"(AT(Halves, p)));
#elif defined(__aarch64__)
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(AT(Halves, p)));
#else
  const Words bits = widen_halves(p), size = bits & 0x7fff;
  const Words finite = (Words)((Floats)(size << 13) * 0x1p112f);
  wide = (Floats)(pick(size >= 0x7c00, finite | 0x7f800000, finite) | (bits & 0x8000) << 16);
#endif
  return wide;
}

// The bits of the nearest f16, with ties to even. 112 is the difference between the exponent biases
// of f32 and f16, so f16's normal numbers have the f32 exponent fields 113 to 142. Adding 0.5
// shifts a smaller number to where an f16 subnormal has its bits.
INLINE Words round_to_f16(Floats x) {
  const Words size = (Words)x & 0x7fffffff;
  const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;
  const Words special = 0x7c00 | ((Words)(size > 0x7f800000) & 0x200);
  const Words finite = pick(size < 113u << 23, subnormal, normal);
  return pick(size >= 143u << 23, special, finite) | ((Words)x >> 16 & 0x8000);
}

// The bits of the nearest bf16, with ties to even. A NaN is made quiet, so that it stays a NaN.
INLINE Words round_to_bf16(Floats x) {
  const Words bits = (Words)x;
  return pick(x != x, bits | 0x400000, bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Loads LANES elements from `index` on, as f32. INT8 and FP8 give their values before scaling.
INLINE Floats load(const void* array, long index, int type) {
  const char* p = (const char*)array + index * size_of(type);
  switch (type) {
    case F16: return load_f16(p);
    case BF16: return (Floats)(widen_halves(p) << 16);
    case INT8: return __builtin_convertvector(widen_bytes(p), Floats);
    // The fields move into an f32's, whose exponent bias is 120 more than FP8's.
    case FP8: return (Floats)((Words)widen_bytes(p) << 20 & 0x87f00000) * 0x1p120f;
    default: return AT(Floats, p);
  }
}

INLINE void store(void* array, long index, int type, Floats x) {
  char* p = (char*)array + index * size_of(type);
  if (type == F32) {
    AT(Floats, p) = x;
  } else {
    const Words bits = type == F16 ? round_to_f16(x) : round_to_bf16(x);
    AT(Halves, p) = __builtin_convertvector(bits, Halves);
  }
}

// A vector's worth of bytes, of which only the first `size` are read. The rest are zero.
OUTLINE Words padded(const void* p, long size) {
  Words copy = {0};
  if (size > 0) __builtin_memcpy(&copy, p, size);
  return copy;
}

// Like `load` and `store`, but they touch at most `count` elements. Lanes past `count` load as 0.
INLINE Floats load_some(const void* array, long index, int type, long count) {
  if (__builtin_expect(count >= LANES, 1)) return load(array, index, type);
  const Words copy = padded((const char*)array + index * size_of(type), count * size_of(type));
  return load(&copy, 0, type);
}

INLINE void store_some(void* array, long index, int type, Floats x, long count) {
  if (__builtin_expect(count >= LANES, 1)) {
    store(array, index, type, x);
  } else if (count > 0) {
    Words copy;
    store(&copy, 0, type, x);
    __builtin_memcpy((char*)array + index * size_of(type), &copy, count * size_of(type));
  }
}

// Puts in order a pair of vectors that has the even elements and then the odd ones.
INLINE void interleave(Floats pair[2]) {
  const Floats evens = pair[0], odds = pair[1];
  pair[0] = SHUFFLE(evens, odds, ZIP_LOWS), pair[1] = SHUFFLE(evens, odds, ZIP_HIGHS);
}

// One round of a transpose or a reduction: `first` gets the even lanes of `a` and `b`, and `second`
// gets the odd lanes. AVX2 is slow to move single lanes between its 128-bit halves. So there each
// round stays within the halves, except the `last`, which exchanges whole halves.
INLINE void deal(Floats* first, Floats* second, Floats a, Floats b, int last) {
#if LANES == 8
#define NEAR_EVENS 0, 2, 8, 10, 4, 6, 12, 14
#define NEAR_ODDS 1, 3, 9, 11, 5, 7, 13, 15
#define LOWS 0, 1, 2, 3, 8, 9, 10, 11
#define HIGHS 4, 5, 6, 7, 12, 13, 14, 15
  *first = last ? SHUFFLE(a, b, LOWS) : SHUFFLE(a, b, NEAR_EVENS);
  *second = last ? SHUFFLE(a, b, HIGHS) : SHUFFLE(a, b, NEAR_ODDS);
#else
  (void)last;
  *first = SHUFFLE(a, b, EVENS), *second = SHUFFLE(a, b, ODDS);
#endif
}

// Lane i of the result is the sum of v[i]'s lanes. `v` is overwritten.
INLINE Floats sum_each(Floats v[LANES]) {
  UNROLL for (int count = LANES / 2; count; count /= 2) {
    UNROLL for (int i = 0; i < count; ++i) {
      Floats first, second;
      deal(&first, &second, v[2 * i], v[2 * i + 1], count == 1);
      v[i] = first + second;
    }
  }
  return v[0];
}

// These two reductions leave their result in every lane.
INLINE Floats sum_lanes(Floats v) {
  UNROLL for (int count = LANES / 2; count; count /= 2) {
    Floats first, second;
    deal(&first, &second, v, v, count == 1);
    v = first + second;
  }
  return v;
}

INLINE Floats largest_lane(Floats v) {
  UNROLL for (int count = LANES / 2; count; count /= 2) {
    Floats first, second;
    deal(&first, &second, v, v, count == 1);
    v = larger(first, second);
  }
  return v;
}

INLINE void transpose(Words v[LANES]) {
  UNROLL for (int count = LANES / 2; count; count /= 2) {
    Floats next[LANES];
    UNROLL for (int i = 0; i < LANES / 2; ++i) {
      deal(&next[i], &next[i + LANES / 2], (Floats)v[2 * i], (Floats)v[2 * i + 1], count == 1);
    }
    UNROLL for (int i = 0; i < LANES; ++i) v[i] = (Words)next[i];
  }
}

// e^x for x <= 0, as 2^n * e^r with |r| <= ln(2) / 2. It is 0 below -87, and NaN stays NaN.
INLINE Floats exp_of_negative(Floats x) {
  const float rounder = 0x1.8p23f;
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
  const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Floats series = splat(1.f / 5040);
  UNROLL for (int i = 0; i < LENGTH(taylor); ++i) {
    series = multiply_add(series, r, splat(taylor[i]));
  }
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return (Floats)((Words)(series * power) & ~(Words)(x < -87.f));
}
