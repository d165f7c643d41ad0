// The products of matvec_batch.c in integers, for INT8 and INT4 weights with precision "fast".
//
// Each block of x is rounded to codes from -127 to 127, with a scale of its own. A block of STRIP
// rows of weights is transposed, so that each 32-bit lane belongs to one row. A step multiplies
// such a vector by one broadcast word of x. So a lane sums a whole block, exactly, and the two
// scales are applied once for all of its 32 products.

// DOT adds to each lane of `sum` the dot product of a word of w and a word of x. Instructions that
// take w unsigned get it with its sign bit flipped, which adds W_OFFSET.
#define W_BITS (W == INT4 ? 4 : 8)
#if LANES == 16 && defined(__AVX512VNNI__)
#define DOT(sum, w, x) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x))
#define CODE_BITS 8
#define W_OFFSET (1 << (W_BITS - 1))
#elif LANES == 8 && defined(__AVXVNNI__)
#define DOT(sum, w, x) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x))
#define CODE_BITS 8
#define W_OFFSET (1 << (W_BITS - 1))
#elif defined(__ARM_FEATURE_DOTPROD)
#define DOT(sum, w, x) __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x))
#define CODE_BITS 8
#define W_OFFSET 0
#elif LANES > 4 && W == INT4
// A lane is two 16-bit sums until the block ends. Each has 16 products of at most 15 * 127.
#define DOT(sum, w, x) MULTIPLY_THEN_ADD("vpmaddubsw", "vpaddw", sum, w, x)
#define SUMS_SHORTS
#define CODE_BITS 8
#define W_OFFSET 8
#else
// vpmaddubsw would saturate with INT8 weights, so both operands are widened to 16 bits.
#if LANES > 4
#define DOT(sum, w, x) MULTIPLY_THEN_ADD("vpmaddwd", "vpaddd", sum, w, x)
#else
#define DOT(sum, w, x) sum += dot_shorts(w, x)
#endif
#define CODE_BITS 16
#define W_OFFSET 0
#endif

// One statement, because a compiler would put off the additions and run out of registers.
#define MULTIPLY_THEN_ADD(multiply, add, sum, w, x)             \
  {                                                             \
    Words product;                                              \
    __asm__ volatile(multiply " %3, %2, %1\n" add " %1, %0, %0" \
                     : "+v"(sum), "=v"(product)                 \
                     : "v"(w), "v"(x));                         \
  }

#if LANES == 4
#define WIDE 4  // vectors in a strip
#define TALL 2  // rows of x in a register tile
#else
#define WIDE 2
#define TALL 4
#endif
#define STRIP (WIDE * LANES)
#define STEPS (BLOCK * CODE_BITS / 32)
// A word of weights takes this many steps. Step s has its elements s, s + PLANES and so on.
#define PLANES (CODE_BITS / W_BITS)
#define WORDS (STEPS / PLANES)  // in a block of weights
// A signed weight is moved to the top of its code, which is quicker than extending its sign.
#define W_FACTOR (W_OFFSET ? 1 : 1 << (CODE_BITS - W_BITS))
#define BLOCK_BYTES (4 * WORDS)

typedef short Shorts __attribute__((vector_size(4 * LANES)));
#if CODE_BITS == 8
typedef signed char Codes __attribute__((vector_size(4 * LANES)));
typedef Bytes NarrowCodes;
#else
typedef Shorts Codes;
typedef Halves NarrowCodes;
#endif

// One block of one row of x. A batch is [block][row] of these.
typedef struct {
  unsigned words[STEPS];
  float scale;
  int start;  // of a sum, which cancels W_OFFSET
} Rounded;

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

INLINE Words add_step(Words sum, Words w, unsigned word) {
  const Words x = word + (Words){0};
  DOT(sum, w, x);
  return sum;
}

INLINE void stage_block(void* batch, long height, long row, long k, long depth,
                        Floats parts[PARTS]) {
  Rounded* const out = (Rounded*)batch + k / BLOCK * height + row;
  Floats largest = splat(__FLT_MIN__), poison = {0}, total = {0};
  UNROLL for (int i = 0; i < PARTS; ++i) {
    largest = larger(magnitude(parts[i]), largest);
    poison += parts[i] - parts[i];  // NaN unless the element is finite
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
  UNROLL for (int i = 0; i < PARTS; ++i) {
    const Floats code = parts[i] / largest * 127 + rounder;
    AT(NarrowCodes, (NarrowCodes*)out->words + i) =
        __builtin_convertvector((Words)code, NarrowCodes);
    total += code - rounder;
  }
  const float nan_or_zero = sum_lanes(poison)[0];
  out->scale = largest[0] / 127 + nan_or_zero;
  out->start = W_OFFSET && nan_or_zero == 0 ? -W_OFFSET * (int)sum_lanes(total)[0] : 0;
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

// One plane of a vector of weights, as DOT takes it.
INLINE Words plane_of(Words packed, int plane) {
  if (W_OFFSET) {
    return (packed ^ (W == INT4 ? 0x88888888 : 0x80808080)) >> W_BITS * plane &
           (W == INT4 ? 0x0f0f0f0f : ~0u);
  }
  const Codes high = (Codes)packed << (CODE_BITS - W_BITS * (plane + 1));
  return (Words)(plane ? high & -W_FACTOR : high);
}

// Adds to one row's `sums` its finished dot products with a block.
INLINE void add_scaled(Floats sums[WIDE], const Words dots[WIDE], const Rounded* x,
                       const Floats scales[WIDE]) {
  UNROLL for (int c = 0; c < WIDE; ++c) {
#ifdef SUMS_SHORTS
    const Ints dot = (Ints)dot_shorts(dots[c], (Words)((Shorts){0} + 1));
#else
    const Ints dot = (Ints)dots[c];
#endif
    const Floats whole = __builtin_convertvector(dot + (W_OFFSET ? x->start : 0), Floats);
    sums[c] = multiply_add(whole * scales[c], splat(x->scale), sums[c]);
  }
}

// Multiplies `tall` rows of x by a block that `decode_block` has stored.
INLINE void add_tile(Floats sums[][WIDE], int tall, const Rounded* x, const Words w[STEPS][WIDE],
                     const Floats scales[WIDE]) {
  Words tile[TALL][WIDE];
  UNROLL for (int r = 0; r < tall; ++r) {
    UNROLL for (int c = 0; c < WIDE; ++c) tile[r][c] = (Words){0};
  }
  UNROLL for (int step = 0; step < STEPS; ++step) {
    UNROLL for (int r = 0; r < tall; ++r) {
      UNROLL for (int c = 0; c < WIDE; ++c) {
        tile[r][c] = add_step(tile[r][c], w[step][c], x[r].words[step]);
      }
    }
  }
  UNROLL for (int r = 0; r < tall; ++r) add_scaled(sums[r], tile[r], x + r, scales);
}

// Inlined in a loop, a tile would have its loads of weights hoisted, and then spilled.
OUTLINE void add_tall_tile(Floats sums[][WIDE], const Rounded* x, const Words w[STEPS][WIDE],
                           const Floats scales[WIDE]) {
  add_tile(sums, TALL, x, w, scales);
}

OUTLINE void add_flat_tile(Floats sums[][WIDE], const Rounded* x, const Words w[STEPS][WIDE],
                           const Floats scales[WIDE]) {
  add_tile(sums, 1, x, w, scales);
}

// Stores a block of a strip in `steps`. Or, given the `only_row` of x, it stores nothing, and
// multiplies the block by that row into steps[0]. It prefetches as many bytes from `next` on.
INLINE void decode_block(Words steps[][WIDE], const char* block, long pitch, const char* next,
                         const Rounded* only_row) {
  UNROLL for (int c = 0; c < WIDE; ++c) {
    if (only_row) steps[0][c] = (Words){0};
    UNROLL for (int word = 0; word < WORDS; word += 4) {
      Words packed[4];
      load_transposed(packed, block + c * LANES * pitch + 4 * word, pitch);
      UNROLL for (int i = 0; i < LANES / 4; ++i, next += 64) prefetch(next);
      UNROLL for (int i = 0; i < 4 * PLANES; ++i) {
        const int plane = i % PLANES, step = plane * WORDS + word + i / PLANES;
        const Words w = plane_of(packed[i / PLANES], plane);
        if (only_row) {
          steps[0][c] = add_step(steps[0][c], w, only_row->words[step]);
        } else {
          steps[step][c] = w;
        }
      }
    }
  }
}

// Up to LANES consecutive blocks of a strip.
typedef struct {
  Floats scales[LANES][WIDE];
  Words copies[STRIP][WORDS];
  const char* weights;  // in the matrix, or in `copies`
  long pitch, blocks;
} Stretch;

// Past a row's end the scales are the next row's, since whole vectors load fastest.
INLINE void load_stretch_scales(Stretch* stretch, const Matrix* w, long first, long block) {
  const long blocks = w->depth / BLOCK, end = w->columns * blocks, start = first * blocks + block;
  const int is_inside = start + (STRIP - 1) * blocks + LANES <= end;
  for (int c = 0; c < WIDE; ++c) {
    Words square[LANES];
    if (is_inside) {
      UNROLL for (int i = 0; i < LANES; ++i) {
        square[i] = (Words)load(w->scales, start + (c * LANES + i) * blocks, F16);
      }
    } else {
      for (long i = 0, at = start + c * LANES * blocks; i < LANES; ++i, at += blocks) {
        square[i] = (Words)load_some(w->scales, at, F16, end - at);
      }
    }
    transpose(square);
    UNROLL for (int i = 0; i < LANES; ++i) {
      stretch->scales[i][c] = (Floats)square[i] * (1.f / W_FACTOR);
    }
  }
}

// Rows are used where they lie, with two exceptions. The last strip may lack some. And with some
// pitches more rows fall in one set of L1 than it has ways, so each line would be fetched many
// times.
INLINE void locate_stretch(Stretch* stretch, const Matrix* w, long first, long block) {
  const long pitch = w->depth / BLOCK * BLOCK_BYTES, rows = least(STRIP, w->columns - first);
  const char* const source = (const char*)w->data + first * pitch + block * BLOCK_BYTES;
  stretch->blocks = least(LANES, w->depth / BLOCK - block);
  stretch->weights = source, stretch->pitch = pitch;
  if (rows == STRIP && pitch % (16 * 4096 / STRIP)) return;
  stretch->weights = (const char*)stretch->copies, stretch->pitch = sizeof *stretch->copies;
  for (long i = 0; i < STRIP; ++i) {
    const char* const row = source + least(i, rows - 1) * pitch;
    if (stretch->blocks < LANES) {
      __builtin_memcpy(stretch->copies[i], row, stretch->blocks * BLOCK_BYTES);
    } else {
      UNROLL for (int j = 0; j < WORDS; ++j) stretch->copies[i][j] =
          AT(Words, row + j * sizeof(Words));
    }
  }
}

OUTLINE void add_to_one_row(Floats dots[WIDE], const Rounded* x, long height,
                            const Stretch* stretch, const char* next) {
  for (long b = 0; b < stretch->blocks; ++b, x += height, next += STRIP * BLOCK_BYTES) {
    Words sums[1][WIDE];
    decode_block(sums, stretch->weights + b * BLOCK_BYTES, stretch->pitch, next, x);
    add_scaled(dots, sums[0], x, stretch->scales[b]);
  }
}

OUTLINE void add_to_rows(Floats dots[][WIDE], const Rounded* x, long height, long live,
                         const Stretch* stretch, const char* next) {
  for (long b = 0; b < stretch->blocks; ++b, x += height, next += STRIP * BLOCK_BYTES) {
    Words steps[STEPS][WIDE];
    decode_block(steps, stretch->weights + b * BLOCK_BYTES, stretch->pitch, next, 0);
    long r = 0;
    for (; r + TALL <= live; r += TALL) add_tall_tile(dots + r, x + r, steps, stretch->scales[b]);
    for (; r < live; ++r) add_flat_tile(dots + r, x + r, steps, stretch->scales[b]);
  }
}

OUTLINE void dot_strip(Floats dots[][WIDE], const void* batch, long height, long live,
                       const Matrix* w, long first) {
  __builtin_memset(dots, 0, live * sizeof *dots);
  const long blocks = w->depth / BLOCK;
  for (long block = 0; block < blocks; block += LANES) {
    Stretch stretch;
    locate_stretch(&stretch, w, first, block);
    load_stretch_scales(&stretch, w, first, block);
    // The next strip is prefetched in address order, as many blocks of it as are multiplied here.
    const long ahead = (first + STRIP) * blocks + block * STRIP;
    UNROLL for (int line = 0; line < STRIP * LANES * SCALE_BYTES; line += 64) {
      prefetch((const char*)w->scales + ahead * SCALE_BYTES + line);
    }
    const char* const next = (const char*)w->data + ahead * BLOCK_BYTES;
    const Rounded* const x = (const Rounded*)batch + block * height;
    if (live == 1) {
      add_to_one_row(dots[0], x, height, &stretch, next);
    } else {
      add_to_rows(dots, x, height, live, &stretch, next);
    }
  }
}
