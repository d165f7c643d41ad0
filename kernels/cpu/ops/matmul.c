// Many rows of activations times a weight matrix. Arithmetic throughput limits its speed.
//
// A workgroup computes a patch of the output, of `share` rows (at most MAX_ROWS) and COLUMNS
// columns. It decodes and transposes its weights into a panel, in which each lane is an output
// column. It then broadcasts each word of x and multiplies it by the panel. A word is the 32 bits
// that one lane multiplies at once: an f32, two bf16, or up to four i8.
//
// Options: the types X, W, RESIDUAL and OUT; ADDS (a residual); MAX_ROWS and COLUMNS. When X is
// INT8 this is gemm_i8, which sums in integers and takes A_STEP and B_STEP, the strides of its
// scales.

// DOT adds to each lane of `sum` the dot product of a word of x and a word of w, each of which has
// PER_WORD elements.
#define INTEGER (X == INT8)
#if INTEGER && LANES == 16 && defined(__AVX512VNNI__)
#define DOT(sum, x, w) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w))
#define PER_WORD 4
#define X_BIAS 0x80808080u  // the instruction takes x unsigned, so 128 is added to each element
#elif INTEGER && LANES == 8 && defined(__AVXVNNI__)
#define DOT(sum, x, w) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w))
#define PER_WORD 4
#define X_BIAS 0x80808080u
#elif INTEGER && LANES > 4
#define DOT(sum, x, w)                                             \
  {                                                                \
    Words pairs;                                                   \
    __asm__("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(x), "v"(w)); \
    sum += pairs;                                                  \
  }
#define PER_WORD 2
#elif INTEGER && defined(__ARM_FEATURE_DOTPROD)
#define DOT(sum, x, w) __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(w))
#define PER_WORD 4
#elif INTEGER
#define DOT(sum, x, w) sum += x * w
#define PER_WORD 1
#elif X == BF16 && W == BF16 && LANES == 16 && defined(__AVX512BF16__)
#define DOT(sum, x, w) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w))
#define PER_WORD 2
#else
#define DOT(sum, x, w) sum = multiply_add((Floats)x, (Floats)w, sum)
#define PER_WORD 1
#endif

#if INTEGER
typedef Words Sums;
#else
typedef Floats Sums;
#endif

// A register tile: the sums of TALL rows, each WIDE vectors wide.
#define TALL 6
#if LANES == 16 || defined(__aarch64__)
#define WIDE 4
#else
#define WIDE 2
#endif
#define DEEP 128                                 // words of each column in a panel
#define STEPS (INTEGER ? DEEP : RUN / PER_WORD)  // words that a register tile sums
#define CARRIED (16 * RUN)                       // elements of a row between calls of `carry`
#define ACROSS (COLUMNS / LANES)                 // vectors in a row of a patch

// Loads a vector of words from element `index` on. Elements past the first `count` are zero.
INLINE Words load_words(const void* array, long index, int type, long count) {
  if (!INTEGER && PER_WORD == 1) return (Words)load_some(array, index, type, count);
  const void* p = (const char*)array + index * size_of(type);
  Words copy;
  if (__builtin_expect(count < LANES * PER_WORD, 0)) {
    copy = padded(p, count * size_of(type));
    p = &copy;
  }
  if (PER_WORD * size_of(type) == 4) return AT(Words, p);
  if (PER_WORD == 1) return (Words)widen_bytes(p);
  const Words pairs = widen_halves(p);  // each pair of i8 is sign-extended to two i16
  return ((Words)((Ints)(pairs << 24) >> 24) & 0xffff) | (Words)((Ints)(pairs << 16) >> 24) << 16;
}

// Fills panel[...][v] with `count` elements, from `k` on, of LANES rows of the weights. The first
// of the rows is that of the output's `column`.
INLINE void pack_columns(Words panel[][ACROSS], int v, const void* data, const void* scales,
                         long column, long columns, long k, long count, long depth) {
  const int scaled = QUANTIZED && !INTEGER;
  float block_scales[LANES][DEEP / BLOCK + LANES];
  long starts[LANES];
  for (int i = 0; i < LANES; ++i) {
    starts[i] = least(column + i, columns - 1) * depth + k;
    if (scaled) load_scales(block_scales[i], scales, starts[i] / BLOCK, count / BLOCK);
  }
  for (long word = 0; word * PER_WORD < count; word += BLOCK) {
    Words parts[PARTS][LANES];
    for (int i = 0; i < LANES; ++i) {
      Floats block[PARTS];
      if (scaled) load_block(block, data, starts[i] + word, BLOCK);
      __builtin_prefetch(weight_address(data, starts[i] + (word + DEEP) * PER_WORD));
      UNROLL for (int p = 0; p < PARTS; ++p) {
        const long at = (word + p * LANES) * PER_WORD;
        parts[p][i] = scaled ? (Words)(block[p] * block_scales[i][word / BLOCK])
                             : load_words(data, starts[i] + at, W, count - at);
      }
    }
    for (int p = 0; p < PARTS; ++p) {
      Words square[LANES];
      UNROLL for (int i = 0; i < LANES; ++i) square[i] = parts[p][i];
      transpose(square);
      UNROLL for (int i = 0; i < LANES; ++i) {
        panel[word + (W == INT4 ? p / 2 * 2 * LANES + 2 * i + p % 2 : p * LANES + i)][v] =
            square[i];
      }
    }
  }
}

// Returns `count` elements of x from `start` on, as words. f32 elements are used in place, and
// other types are decoded into `strip`.
INLINE const unsigned* row_words(unsigned strip[DEEP], const void* x, long start, long count,
                                 long depth) {
  for (long i = 0; i < count; i += 64 / size_of(X)) {
    __builtin_prefetch((const char*)x + (start + i + TALL * depth) * size_of(X));
  }
  if (X == F32) return (const unsigned*)x + start;
  for (long word = 0; word * PER_WORD < count; word += LANES) {
    Words loaded = load_words(x, start + word * PER_WORD, X, count - word * PER_WORD);
#ifdef X_BIAS
    loaded ^= X_BIAS;
#endif
    AT(Words, strip + word) = loaded;
  }
  return strip;
}

static __attribute__((noinline)) void multiply_tile(Sums sums[][ACROSS], const unsigned* x[TALL],
                                                    const Words panel[][ACROSS], int v,
                                                    long words) {
  for (long first = 0; first < words; first += STEPS) {
    Sums tile[TALL][WIDE];
    UNROLL for (int r = 0; r < TALL; ++r) {
      UNROLL for (int c = 0; c < WIDE; ++c) tile[r][c] = (Sums){0};
    }
    const long end = least(first + STEPS, words);
#pragma GCC unroll 4
    for (long k = first; k < end; ++k) {
      Words w[WIDE];
      UNROLL for (int c = 0; c < WIDE; ++c) w[c] = panel[k][v + c];
      UNROLL for (int r = 0; r < TALL; ++r) {
        const Words word = x[r][k] + (Words){0};
        UNROLL for (int c = 0; c < WIDE; ++c) {
          Sums sum = tile[r][c];
          DOT(sum, word, w[c]);
          tile[r][c] = sum;
        }
      }
    }
    UNROLL for (int r = 0; r < TALL; ++r) {
      UNROLL for (int c = 0; c < WIDE; ++c) sums[r][v + c] += tile[r][c];
    }
  }
}

// The part of the output that one workgroup computes.
typedef struct {
  long top, rows, left, columns;
  Sums sums[MAX_ROWS + TALL][ACROSS];
  Floats totals[INTEGER ? 1 : MAX_ROWS][ACROSS];  // where `carry` moves float `sums`
} Patch;

INLINE void multiply(Patch* patch, const void* x, const void* data, const void* scales, long rows,
                     long columns, long depth, long share, const FrGroup* group) {
  patch->top = group->id[1] * share, patch->left = (long)group->id[0] * COLUMNS;
  patch->rows = least(share, rows - patch->top);
  patch->columns = least(COLUMNS, columns - patch->left);
  __builtin_memset(patch->sums, 0, (patch->rows + TALL) * sizeof *patch->sums);
  if (!INTEGER) __builtin_memset(patch->totals, 0, patch->rows * sizeof *patch->totals);
  Words panel[DEEP][ACROSS], excess[ACROSS] = {0};
  unsigned strips[TALL][DEEP] __attribute__((aligned(64)));

  for (long k = 0; k < depth; k += DEEP * PER_WORD) {
    const long count = least(DEEP * PER_WORD, depth - k), words = (count + PER_WORD - 1) / PER_WORD;
    for (int v = 0; v < ACROSS; ++v) {
      pack_columns(panel, v, data, scales, patch->left + v * LANES, columns, k, count, depth);
#ifdef X_BIAS
      // `excess` is what the bias adds to each column's sums. It is subtracted at the end.
      const Words bias = X_BIAS + (Words){0};
      for (long word = 0; word < words; ++word) DOT(excess[v], bias, panel[word][v]);
#endif
    }
    for (long top = 0; top < patch->rows; top += TALL) {
      const unsigned* x_words[TALL];
      for (int r = 0; r < TALL; ++r) {
        const long start = least(patch->top + top + r, rows - 1) * depth + k;
        x_words[r] = row_words(strips[r], x, start, count, depth);
      }
      for (int v = 0; v * LANES < patch->columns; v += WIDE) {
        multiply_tile(patch->sums + top, x_words, panel, v, words);
      }
    }
#if !INTEGER
    if (k + count < depth && (k + count) % CARRIED == 0) {
      for (long r = 0; r < patch->rows; ++r) {
        for (int v = 0; v < ACROSS; ++v) carry(&patch->totals[r][v], &patch->sums[r][v]);
      }
    }
#endif
  }
#ifdef X_BIAS
  for (long r = 0; r < patch->rows; ++r) {
    for (int v = 0; v < ACROSS; ++v) patch->sums[r][v] -= excess[v];
  }
#else
  (void)excess;
#endif
}

#if INTEGER
void ENTRY(const void* a, const void* b, const float* a_scales, const float* b_scales, void* out,
           int rows, int columns, int depth, int share, const FrGroup* group) {
  Patch patch;
  multiply(&patch, a, b, b, rows, columns, depth, share, group);
  for (long r = 0; r < patch.rows; ++r) {
    for (long c = 0; c < patch.columns; c += LANES) {
      const long row = patch.top + r, column = patch.left + c, count = patch.columns - c;
      const Floats sums = __builtin_convertvector((Ints)patch.sums[r][c / LANES], Floats);
      const Floats b_scale = B_STEP ? load_some(b_scales, column, F32, count) : splat(*b_scales);
      const Floats value = sums * (a_scales[row * A_STEP] * b_scale);
      store_some(out, row * columns + column, OUT, value, count);
    }
  }
}
#else
void ENTRY(const void* x, const void* data, const void* scales, const void* residual, void* out,
           int rows, int columns, int depth, int share, const FrGroup* group) {
  Patch patch;
  multiply(&patch, x, data, scales, rows, columns, depth, share, group);
  for (long r = 0; r < patch.rows; ++r) {
    for (long c = 0; c < patch.columns; c += LANES) {
      const long at = (patch.top + r) * columns + patch.left + c, count = patch.columns - c;
      Floats value = patch.totals[r][c / LANES] + patch.sums[r][c / LANES];
      if (ADDS) value += load_some(residual, at, RESIDUAL, count);
      store_some(out, at, OUT, value, count);
    }
  }
}
#endif
