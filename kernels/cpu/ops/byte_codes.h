// The integer arithmetic of byte_row.h and byte_dots.h, for INT8 and INT4 weights.
//
// Each block of x is rounded to codes from -127 to 127, with a scale of its own. A block's dot
// product is summed exactly, in any order. It is then multiplied by the weights' scale, and
// `add_scaled` takes a row's blocks in order. So both files give the same bits.

// A 32-bit lane takes the dot product of a word of w and a word of x. DOT adds that to a sum in one
// instruction. Instructions that take w unsigned get it with its sign bit flipped, which adds
// W_OFFSET.
#define W_BITS (W == INT4 ? 4 : 8)
#if LANES == 16 && defined(__AVX512VNNI__)
#define DOT(sum, w, x) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x))
#define W_OFFSET (1 << (W_BITS - 1))
#elif LANES == 8 && defined(__AVXVNNI__)
#define DOT(sum, w, x) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x))
#define W_OFFSET (1 << (W_BITS - 1))
#elif defined(__ARM_FEATURE_DOTPROD)
#define DOT(sum, w, x) __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x))
#define W_OFFSET 0
#elif LANES > 4 && W == INT4
// A lane is two 16-bit sums until the block ends. Each has 16 products of at most 15 * 127.
#define SUMS_SHORTS 1
#define W_OFFSET 8
#elif LANES > 4
// vpmaddubsw would saturate with an offset of 128. So its unsigned operand is |x|, and w has all
// its bits flipped where x is negative. That gives -w - 1, which unlike -w never overflows.
#define FLIPS 1
#define W_OFFSET 0
#else
#define CODE_BITS 16  // both operands are widened
#define W_OFFSET 0
#endif

#ifndef CODE_BITS
#define CODE_BITS 8
#endif
#ifndef SUMS_SHORTS
#define SUMS_SHORTS 0
#endif
#ifndef FLIPS
#define FLIPS 0
#endif

#define WIDE (LANES == 4 ? 4 : 2)  // vectors in a strip
#define STRIP (WIDE * LANES)
#define STEPS (BLOCK * CODE_BITS / 32)
// A word of weights takes this many steps. Step s has its elements s, s + PLANES and so on.
#define PLANES (CODE_BITS / W_BITS)
#define WORDS (STEPS / PLANES)  // in a block of weights
// A signed weight is moved to the top of its code, which is quicker than extending its sign.
#define W_FACTOR (W_OFFSET ? 1 : 1 << (CODE_BITS - W_BITS))
#define BLOCK_BYTES (4 * WORDS)
#define ZIP_HALVES 0, 4, 1, 5, 2, 6, 3, 7  // of an AVX2 vector

typedef short Shorts __attribute__((vector_size(4 * LANES)));
#if CODE_BITS == 8
typedef signed char Codes __attribute__((vector_size(4 * LANES)));
typedef Bytes NarrowCodes;
#else
typedef Shorts Codes;
typedef Halves NarrowCodes;
#endif

// One block of one row of x.
typedef struct {
  unsigned planes[PLANES + FLIPS][WORDS];  // the last has the bits to flip, if FLIPS
  float scale;
  unsigned start;  // of a sum, which cancels W_OFFSET or the flips
} Rounded;

// Stores the low CODE_BITS of each lane of a block's vectors.
INLINE void store_codes(unsigned planes[][WORDS], const Words codes[PARTS]) {
  typedef signed char Block __attribute__((vector_size(BLOCK)));
#if LANES == 8
  // Narrowing is slow before AVX-512. This packs within each half, and then puts the words in
  // order.
  Shorts pairs[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    pairs[i] = __builtin_ia32_packusdw256((Ints)codes[2 * i] & 0xff, (Ints)codes[2 * i + 1] & 0xff);
  }
  const Words packed = (Words)__builtin_ia32_packuswb256(pairs[0], pairs[1]);
  AT(Words, planes) = SHUFFLE(packed, packed, ZIP_HALVES);
#else
  UNROLL for (int i = 0; i < PARTS; ++i) {
    AT(NarrowCodes, (NarrowCodes*)planes + i) = __builtin_convertvector(codes[i], NarrowCodes);
  }
#endif
  if (FLIPS) {
    const Block bytes = AT(Block, planes), flips = bytes < 0;
    AT(Block, planes) = (bytes ^ flips) - flips, AT(Block, planes + PLANES) = flips;
  }
}

INLINE void round_block(Rounded* out, Floats parts[PARTS]) {
  Floats largest = splat(__FLT_MIN__), excess = {0};
  UNROLL for (int i = 0; i < PARTS; ++i) {
    largest = larger(magnitude(parts[i]), largest);
    excess += parts[i] - parts[i];  // NaN unless the element is finite
  }
  largest = largest_lane(largest);
  UNROLL for (int planes = 1; planes < PLANES; planes *= 2) {
    Floats dealt[PARTS];
    UNROLL for (int i = 0; i < PARTS / 2; ++i) {
      dealt[i] = SHUFFLE(parts[2 * i], parts[2 * i + 1], EVENS);
      dealt[i + PARTS / 2] = SHUFFLE(parts[2 * i], parts[2 * i + 1], ODDS);
    }
    UNROLL for (int i = 0; i < PARTS; ++i) parts[i] = dealt[i];
  }
  // f32s near 1.5 * 2^23 are 1 apart, so adding that rounds to an integer, in the low bits.
  const float rounder = 0x1.8p23f;
  Words codes[PARTS];
  UNROLL for (int i = 0; i < PARTS; ++i) {
    const Floats code = parts[i] / largest * 127 + rounder, whole = code - rounder;
    codes[i] = (Words)code;
    excess += FLIPS ? (Floats)((Words)whole & (Words)(whole < 0)) : whole * W_OFFSET;
  }
  store_codes(out->planes, codes);
  const float total = sum_lanes(excess)[0];
  const int start = total == total ? -(int)total : 0;
  out->scale = total == total ? largest[0] / 127 : total;
  out->start = SUMS_SHORTS ? (unsigned short)start : start;
}

// One plane of a vector of weights, as `multiply_codes` takes it.
INLINE Words plane_of(Words packed, int plane) {
  if (W_OFFSET) {
    return (packed ^ (W == INT4 ? 0x88888888 : 0x80808080)) >> W_BITS * plane &
           (W == INT4 ? 0x0f0f0f0f : ~0u);
  }
  const Codes high = (Codes)packed << (CODE_BITS - W_BITS * (plane + 1));
  return (Words)(plane ? high & -W_FACTOR : high);
}

INLINE Words dot_shorts(Words a, Words b) {
  Words sums;
#if LANES > 4
  __asm__("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
#elif defined(__aarch64__)
  Words high;
  __asm__("smull %0.4s, %2.4h, %3.4h\nsmull2 %1.4s, %2.8h, %3.8h\naddp %0.4s, %0.4s, %1.4s"
          : "=&w"(sums), "=&w"(high)
          : "w"(a), "w"(b));
#else
  sums = (Words)__builtin_ia32_pmaddwd128((Shorts)a, (Shorts)b);
#endif
  return sums;
}

INLINE Words add_shorts_of_lane(Words v) { return dot_shorts(v, (Words)((Shorts){0} + 1)); }

INLINE Words add_sums(Words a, Words b) {
  return SUMS_SHORTS ? (Words)((Shorts)a + (Shorts)b) : a + b;
}

// The dot products of the words of `w` and `x`, as sums. `flips` is used only if FLIPS.
INLINE Words multiply_codes(Words w, Words x, Words flips) {
  Words sums = {0};
#ifdef DOT
  DOT(sums, w, x);
#elif CODE_BITS == 16
  sums = dot_shorts(w, x);
#else
  __asm__("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(FLIPS ? x : w), "v"(FLIPS ? w ^ flips : x));
  if (FLIPS) sums = add_shorts_of_lane(sums);
#endif
  return sums;
}

INLINE Words add_codes(Words sums, Words w, Words x, Words flips) {
#ifdef DOT
  DOT(sums, w, x);
#else
  sums = add_sums(sums, multiply_codes(w, x, flips));
#if LANES > 4
  __asm__ volatile("" : "+v"(sums));  // or a compiler puts off the additions, and spills
#endif
#endif
  return sums;
}

// The finished sums of blocks, times their weights' scales.
INLINE Floats weigh_sums(Words sums, Floats scales) {
  return __builtin_convertvector((Ints)(SUMS_SHORTS ? add_shorts_of_lane(sums) : sums), Floats) *
         scales;
}

INLINE Floats load_weight_scales(const void* scales, long index, long count) {
  return load_some(scales, index, F16, count) * (1.f / W_FACTOR);
}

INLINE Floats add_scaled(Floats total, Floats weighed, float x_scale) {
  return multiply_add(weighed, splat(x_scale), total);
}

// Loads 16 bytes from each of LANES rows, `pitch` apart. Lane i of words[j] is word j of row i.
INLINE void load_transposed(Words words[4], const char* rows, long pitch) {
  typedef float Quad __attribute__((vector_size(16)));
  Floats v[4], dealt[4];
  // The order of the rows follows from `deal`, which on AVX2 stays within each half.
  const long between_vectors = LANES == 16 ? 4 * pitch : pitch,
             between_quads = LANES == 16 ? pitch : 4 * pitch;
  UNROLL for (int i = 0; i < 4; ++i, rows += between_vectors) {
    __asm__("" : "+r"(rows));  // or a compiler keeps an offset for each row, and spills those
#define QUAD(q) AT(Quad, rows + q * between_quads)
#if LANES == 4
    v[i] = QUAD(0);
#elif LANES == 8
    __asm__("vmovups %1, %x0\nvinsertf128 $1, %2, %0, %0"
            : "=x"(v[i])
            : "m"(QUAD(0)), "m"(QUAD(1)));
#else
    __asm__(
        "vbroadcastf32x4 %1, %0\nvinsertf32x4 $1, %2, %0, %0\n"
        "vinsertf32x4 $2, %3, %0, %0\nvinsertf32x4 $3, %4, %0, %0"
        : "=v"(v[i])
        : "m"(QUAD(0)), "m"(QUAD(1)), "m"(QUAD(2)), "m"(QUAD(3)));
#endif
  }
  UNROLL for (int i = 0; i < 2; ++i) deal(&dealt[i], &dealt[i + 2], v[2 * i], v[2 * i + 1], 0);
  UNROLL for (int i = 0; i < 2; ++i) deal(&v[i], &v[i + 2], dealt[2 * i], dealt[2 * i + 1], 0);
  UNROLL for (int j = 0; j < 4; ++j) words[j] = (Words)v[j];
}
