// Tiles for generated C: windows, loads, stores, transposes and row reductions. See docs/cpu.md.
//
// A tile is one array for the whole workgroup, in C order, of its elements' storage type. A
// *borrowed* tile is a table of the addresses of its rows instead, most of which lie in the array
// that the tile was loaded from. Room for the other rows follows the table.
//
// The emitter wraps each FR_INLINE function here in one whose shapes and types are constants.
// Before this file it defines FrRowNumber, the type of a gather's row numbers.

#define FR_LOOP _Pragma("GCC unroll 1")
#define FR_AT(T, address) (*(unaligned_##T*)(address))
enum { kFrLine = 64 };  // bytes in a cache line

typedef u32 FrQuad __attribute__((vector_size(16), aligned(1)));

FR_INLINE i64 fr_least(i64 a, i64 b) { return a < b ? a : b; }
FR_INLINE i64 fr_most(i64 a, i64 b) { return a > b ? a : b; }
FR_INLINE int fr_round_up(int n, int unit) { return (n + unit - 1) / unit * unit; }

// Row `r` of a tile whose rows have `bytes` each.
FR_INLINE const char* fr_tile_row(const void* tile, bool borrowed, int r, int bytes) {
  return borrowed ? ((const char* const*)tile)[r] : (const char*)tile + r * bytes;
}

// Copies a row of a tile. A compiler would expand a long memcpy to a slow string instruction.
FR_INLINE void fr_copy_row(char* to, const char* from, int bytes) {
  const int whole = bytes / sizeof(vu32) * sizeof(vu32);
  _Pragma("GCC unroll 4") for (int at = 0; at < whole; at += sizeof(vu32)) {
    FR_AT(u32, to + at) = FR_AT(u32, from + at);
  }
  __builtin_memcpy(to + whole, from + whole, bytes - whole);
}

// Windows

// `Window` in ir/_tiles/steps.py. The strides count bytes.
typedef struct {
  char* origin;  // the element in row 0 and column 0
  i64 row_stride, column_stride, top, left, rows, columns;
  const FrRowNumber* numbers;  // if not null, these rows replace those from `top` on
} FrWindow;

// Rows of memory to prefetch.
typedef struct {
  const char* start;
  i64 stride;
  int rows, bytes;
} FrAhead;

// What a load tells later dots.
typedef struct {
  int rows, columns;  // the tile has only fill from this row on, and from this column on
  FrAhead ahead[2];   // the next iteration's window; the second is for a quantized tile's scales
} FrLoaded;

// Which way a loop moves a window.
enum { kFrStays, kFrMovesDown, kFrMovesRight };

// The columns of a tile that are inside its window. Both are 0 if none is.
typedef struct {
  int first, end;
} FrSpan;

FR_INLINE FrSpan fr_span(const FrWindow* w, int columns) {
  if (w->left <= -columns || w->left >= w->columns || !w->columns) return (FrSpan){0, 0};
  return (FrSpan){fr_most(-w->left, 0), fr_min((u64)w->columns - w->left, columns)};
}

FR_INLINE u64 fr_row_number(const FrWindow* w, int r) {
  return w->numbers ? w->numbers[r] : w->top + r;
}

FR_INLINE char* fr_element(const FrWindow* w, u64 row, i64 column) {
  return w->origin + (i64)row * w->row_stride + column * w->column_stride;
}

// Guesses that the next window adjoins this one.
FR_INLINE FrAhead fr_ahead(const FrWindow* w, int rows, int columns, int size, int motion) {
  const i64 top = w->top + (motion == kFrMovesDown ? rows : 0);
  const i64 left = w->left + (motion == kFrMovesRight ? columns : 0);
  const bool inside = (u64)top < w->rows && (u64)left < w->columns;
  if (motion == kFrStays || !inside || w->column_stride != size) return (FrAhead){0};
  return (FrAhead){fr_element(w, top, left), w->row_stride, fr_least(w->rows - top, rows),
                   fr_least(w->columns - left, columns) * size};
}

// Loads and stores. `size` is an element's bytes.

FR_INLINE void fr_move_elements(char* to, i64 to_stride, const char* from, i64 from_stride,
                                int count, int size) {
  if (to_stride == size && from_stride == size) {
    __builtin_memcpy(to, from, (unsigned)count * size);
    return;
  }
  FR_LOOP for (; count; --count, to += to_stride, from += from_stride) {
    __builtin_memcpy(to, from, size);
  }
}

// `fill` has the element in its low bytes.
FR_INLINE void fr_fill_row(char* row, u64 fill, int bytes, int size) {
  const u64 ones = ~0ull >> (64 - 8 * size), repeated = (fill & ones) * (~0ull / ones);
  const FrQuad quad = (FrQuad)(FR_VECTOR(u64, 2)){repeated, repeated};
  FR_LOOP for (int n = 0; n < bytes / 16; ++n)((FrQuad*)row)[n] = quad;
  __builtin_memcpy(row + bytes / 16 * 16, &quad, bytes % 16);
}

FR_INLINE void fr_load_tile(void* tile, FrLoaded* loaded, const FrWindow* window, u64 fill,
                            bool borrowed, int rows, int columns, int size, int motion) {
  const FrWindow w = *window;
  const FrSpan span = fr_span(&w, columns);
  const int bytes = columns * size;
  const bool whole = span.end - span.first == columns && (columns == 1 || w.column_stride == size);
  const char** const table = tile;
  char* own = borrowed ? (char*)(table + fr_round_up(rows, kFrLine / sizeof *table)) : tile;
  const char* padding = 0;  // a borrowed tile's rows outside the window share one row of fill
  int end = 0;
  if (borrowed && whole && !w.numbers && (u64)w.top < w.rows) {
    const char* row = fr_element(&w, w.top, w.left);
    const int count = fr_least(w.rows - w.top, rows);
    FR_LOOP for (; end < count; ++end, row += w.row_stride) table[end] = row;
    own += end * bytes;
  }
  FR_LOOP for (int r = end; r < rows; ++r, own += bytes) {
    const u64 number = fr_row_number(&w, r);
    const bool inside = number < w.rows && span.end;
    const char *const from = fr_element(&w, number, w.left + span.first), *row = own;
    if (inside) end = r + 1;
    if (FR_LIKELY(inside && whole)) {
      if (!borrowed) fr_copy_row(own, from, bytes);
      row = from;
    } else if (borrowed && !inside && padding) {
      row = padding;
    } else {
      fr_fill_row(own, fill, bytes, size);
      if (inside) {
        const int count = span.end - span.first;
        fr_move_elements(own + span.first * size, size, from, w.column_stride, count, size);
      } else {
        padding = own;
      }
    }
    if (borrowed) table[r] = row;
  }
  *loaded = (FrLoaded){end, span.end, {fr_ahead(&w, rows, columns, size, motion)}};
}

FR_INLINE void fr_store_tile(const FrWindow* window, const void* tile, bool borrowed, int rows,
                             int columns, int size) {
  const FrWindow w = *window;
  const FrSpan span = fr_span(&w, columns);
  const int count = span.end - span.first;
  const bool whole = count == columns && (columns == 1 || w.column_stride == size);
  if (!count) return;
  FR_LOOP for (int r = 0; r < rows; ++r) {
    const u64 number = fr_row_number(&w, r);
    if (number >= w.rows) continue;
    char* const to = fr_element(&w, number, w.left + span.first);
    const char* const row = fr_tile_row(tile, borrowed, r, columns * size);
    if (FR_LIKELY(whole)) {
      // The processor's own prefetching starts anew in each row.
      const char* const later =
          fr_element(&w, fr_row_number(&w, fr_least(r + 4, rows - 1)), w.left);
      FR_LOOP for (int at = 0; at < columns * size; at += kFrLine)
          __builtin_prefetch(later + at, 1);
      fr_copy_row(to, row, columns * size);
    } else {
      fr_move_elements(to, w.column_stride, row + span.first * size, size, count, size);
    }
  }
}

// Transposes

// Shuffle patterns that stay within each group of four lanes. They interleave the low or the high
// halves of two vectors' groups, by single lanes or by pairs.
#define FR_ZIP_LANES(l, high) ((l) / 4 * 4 + (l) % 4 / 2 + (l) % 2 * FR_V + 2 * (high))
#define FR_ZIP_PAIRS(l, high) ((l) / 4 * 4 + (l) % 2 + (l) % 4 / 2 * FR_V + 2 * (high))

// The 16 bytes at `offset` in every fourth row, side by side. An insertion from memory needs no
// shuffle unit.
FR_INLINE vu32 fr_load_quads(const char* const* rows, int offset) {
#define FR_QUAD(n) (*(const FrQuad*)(rows[4 * (n)] + offset))
#if FR_AVX512
  vu32 x;
  __asm__(
      "vbroadcasti32x4 %1, %0\nvinserti32x4 $1, %2, %0, %0\n"
      "vinserti32x4 $2, %3, %0, %0\nvinserti32x4 $3, %4, %0, %0"
      : "=v"(x)
      : "m"(FR_QUAD(0)), "m"(FR_QUAD(1)), "m"(FR_QUAD(2)), "m"(FR_QUAD(3)));
  return x;
#elif FR_AVX2
  vu32 x;
  __asm__("vmovdqu %1, %x0\nvinserti128 $1, %2, %0, %0"
          : "=x"(x)
          : "m"(FR_QUAD(0)), "m"(FR_QUAD(1)));
  return x;
#else
  FrQuad quads[FR_V / 4];
  FR_UNROLL for (int n = 0; n < FR_V / 4; ++n) quads[n] = FR_QUAD(n);
  return FR_AT(u32, quads);
#endif
}

// Lane l of words[j] gets the 32-bit word j of the 16 bytes at `offset` in rows[l].
FR_INLINE void fr_load_across(vu32 words[4], const char* const rows[FR_V], int offset) {
  const vu32 a = fr_load_quads(rows, offset), b = fr_load_quads(rows + 1, offset);
  const vu32 c = fr_load_quads(rows + 2, offset), d = fr_load_quads(rows + 3, offset);
  const vu32 ab0 = FR_SHUFFLE(a, b, FR_ZIP_LANES, 0), ab1 = FR_SHUFFLE(a, b, FR_ZIP_LANES, 1);
  const vu32 cd0 = FR_SHUFFLE(c, d, FR_ZIP_LANES, 0), cd1 = FR_SHUFFLE(c, d, FR_ZIP_LANES, 1);
  words[0] = FR_SHUFFLE(ab0, cd0, FR_ZIP_PAIRS, 0),
  words[1] = FR_SHUFFLE(ab0, cd0, FR_ZIP_PAIRS, 1);
  words[2] = FR_SHUFFLE(ab1, cd1, FR_ZIP_PAIRS, 0),
  words[3] = FR_SHUFFLE(ab1, cd1, FR_ZIP_PAIRS, 1);
}

FR_INLINE void fr_list_rows(const char* list[FR_V], const void* tile, bool borrowed, int top,
                            int bytes) {
  FR_UNROLL for (int l = 0; l < FR_V; ++l) list[l] = fr_tile_row(tile, borrowed, top + l, bytes);
}

// `rows` and `columns` are the source's.
FR_INLINE void fr_transpose_tile(char* out, const void* tile, bool borrowed, int rows, int columns,
                                 int size) {
  const int bytes = columns * size, stride = rows * size;
  if (rows == 1 || columns == 1)
    return fr_copy_row(out, fr_tile_row(tile, borrowed, 0, 0), rows * bytes);
  if (size == 8) {
    FR_LOOP for (int r = 0; r < rows; ++r) {
      const char* const row = fr_tile_row(tile, borrowed, r, bytes);
      fr_move_elements(out + r * size, stride, row, size, columns, size);
    }
    return;
  }
  FR_LOOP for (int top = 0; top < rows; top += FR_V) {
    const char* list[FR_V];
    fr_list_rows(list, tile, borrowed, top, bytes);
    char* to = out + top * size;
    FR_LOOP for (int offset = 0; offset < bytes; offset += sizeof(FrQuad)) {
      vu32 words[4];
      fr_load_across(words, list, offset);
      FR_UNROLL for (int j = 0; j < 4; ++j) {
        FR_LOOP for (int shift = 0; shift < 32; shift += 8 * size, to += stride) {
          if (size == 4) FR_AT(u32, to) = words[j];
          if (size == 2) FR_AT(u16, to) = fr_narrow_u16(words[j] >> shift);
          if (size == 1) FR_AT(u8, to) = fr_narrow_u8(words[j] >> shift);
        }
      }
    }
  }
}

// Row reductions

// Defines fr_reduce_NAME_T, for one of the prelude's reductions. Two chains hide their latency.
#define FR_ROW_REDUCTION(NAME, T)                                                          \
  FR_INLINE void fr_reduce_##NAME##_##T(T* out, const void* tile, bool borrowed, int rows, \
                                        int columns) {                                     \
    const int count = columns / FR_V, half = count / 2;                                    \
    FR_LOOP for (int r = 0; r < rows; ++r) {                                               \
      const unaligned_##T* const x =                                                       \
          (const void*)fr_tile_row(tile, borrowed, r, columns * sizeof(T));                \
      v##T a = x[0], b = x[half];                                                          \
      FR_LOOP for (int j = 1; j < half; ++j) {                                             \
        a = fr_pair_##NAME##_##T(a, x[j]), b = fr_pair_##NAME##_##T(b, x[half + j]);       \
      }                                                                                    \
      if (half) a = fr_pair_##NAME##_##T(a, b);                                            \
      if (half && count % 2) a = fr_pair_##NAME##_##T(a, x[count - 1]);                    \
      out[r] = fr_fold_##NAME##_##T(a);                                                    \
    }                                                                                      \
  }

// The larger or smaller of two vectors, in one instruction. A lane with a NaN may give anything.
#if FR_AVX512 || FR_AVX2
#define FR_EXTREME(NAME, a, b)                                           \
  ({                                                                     \
    vf32 extreme;                                                        \
    __asm__("v" #NAME "ps %2, %1, %0" : "=v"(extreme) : "v"(a), "v"(b)); \
    extreme;                                                             \
  })
#elif FR_NEON
#define FR_EXTREME(NAME, a, b)                                                  \
  ({                                                                            \
    vf32 extreme;                                                               \
    __asm__("f" #NAME " %0.4s, %1.4s, %2.4s" : "=w"(extreme) : "w"(a), "w"(b)); \
    extreme;                                                                    \
  })
#else
#define FR_EXTREME(NAME, a, b) fr_pair_##NAME##_f32(a, b)
#endif

// The lanes in which either vector has a NaN.
FR_INLINE u32 fr_unordered(vf32 a, vf32 b) {
#if FR_AVX512
  return (u16)__builtin_ia32_cmpps512_mask(a, b, 3, -1, FR_ROUND_AS_SET);
#elif FR_AVX2
  return fr_bits((vbool)__builtin_ia32_cmpps256(a, b, 3));
#else
  return 0;  // FR_EXTREME keeps a NaN here
#endif
}

// The same for the max or min of f32, which looks for a NaN apart from the chain of comparisons.
#define FR_ROW_EXTREME(NAME, T)                                                                \
  FR_INLINE void fr_reduce_##NAME##_f32(f32* out, const void* tile, bool borrowed, int rows,   \
                                        int columns) {                                         \
    const int count = columns / FR_V, half = count / 2;                                        \
    FR_LOOP for (int r = 0; r < rows; ++r) {                                                   \
      const unaligned_f32* const x = (const void*)fr_tile_row(tile, borrowed, r, 4 * columns); \
      vf32 a = x[count - 1];                                                                   \
      u32 nans = count % 2 ? fr_unordered(a, a) : 0;                                           \
      _Pragma("GCC unroll 4") for (int j = 0; j < half; ++j) {                                 \
        const vf32 b = x[2 * j], c = x[2 * j + 1], either = FR_EXTREME(NAME, b, c);            \
        a = FR_EXTREME(NAME, a, either), nans |= fr_unordered(b, c);                           \
      }                                                                                        \
      if (FR_V > 8) a = FR_EXTREME(NAME, a, FR_SHUFFLE(a, a, FR_ACROSS, 8));                   \
      if (FR_V > 4) a = FR_EXTREME(NAME, a, FR_SHUFFLE(a, a, FR_ACROSS, 4));                   \
      a = FR_EXTREME(NAME, a, FR_SHUFFLE(a, a, FR_ACROSS, 2));                                 \
      a = FR_EXTREME(NAME, a, FR_SHUFFLE(a, a, FR_ACROSS, 1));                                 \
      out[r] = nans ? __builtin_nanf("") : a[0];                                               \
    }                                                                                          \
  }

// Exponentials and the error function, which are most of the work outside the dots of an attention
// and of a GELU. They give the bits of math.h's. Each takes `n` vectors, up to 4, side by side,
// since one alone is a long chain of dependent instructions.

#define FR_EACH_OF(n) FR_UNROLL for (int j = 0; j < n; ++j)

FR_INLINE void fr_polynomials(vf32* y, const vf32* x, int n, const f32* terms, int count) {
  FR_EACH_OF(n) y[j] = fr_splat_f32(terms[count - 1]);
  FR_UNROLL for (int term = count - 2; term >= 0; --term) {
    FR_EACH_OF(n) {
      y[j] = fr_vfma(y[j], x[j], fr_splat_f32(terms[term]));
#if FR_AVX512 || FR_AVX2
      __asm__ volatile("" : "+v"(y[j]));  // or gcc would print one chain after the other
#endif
    }
  }
}

FR_OUTLINE vf32 fr_any_exp(vf32 x, bool is_base_2) { return is_base_2 ? fr_vexp2(x) : fr_vexp(x); }

// This is quicker if each result is 0 or a normal number.
FR_INLINE void fr_exponentials(vf32* y, const vf32* given, int n, bool is_base_2) {
  static const f32 terms[2][8] = {
      {1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f},
      {1, 6.93147181e-01f, 2.40226507e-01f, 5.55041087e-02f, 9.61812911e-03f, 1.33335581e-03f,
       1.54035304e-04f, 1.52527338e-05f}};
  vf32 r[4];
  vi32 vanishes[4], k[4];
  u32 moderate = FR_FULL;
  FR_EACH_OF(n) {
    vanishes[j] = given[j] < (is_base_2 ? -150.0f : -104.0f);
    r[j] = (vf32)((vi32)given[j] & ~vanishes[j]);
    moderate &= fr_bits(fr_vabs(r[j]) <= (is_base_2 ? 125.0f : 86.0f));
  }
  if (FR_RARELY(moderate != FR_FULL)) {
    FR_EACH_OF(n) y[j] = fr_any_exp(given[j], is_base_2);
    return;
  }
  FR_EACH_OF(n) {
    const vf32 whole = fr_nearest(r[j], is_base_2 ? 1 : FR_LOG2_E, k + j);
    r[j] = is_base_2 ? r[j] - whole
                     : fr_vfma(whole, fr_splat_f32(-FR_LN2_LOW),
                               fr_vfma(whole, fr_splat_f32(-FR_LN2_HIGH), r[j]));
  }
  fr_polynomials(y, r, n, terms[is_base_2], is_base_2 ? 8 : 6);
  FR_EACH_OF(n) {
    if (!is_base_2) y[j] = 1.0f + fr_vfma(r[j] * r[j], y[j], r[j]);
    y[j] = (vf32)(((vi32)y[j] + (k[j] << 23)) & ~vanishes[j]);
  }
}

FR_INLINE void fr_error_functions(vf32* y, const vf32* x, int n) {
  vf32 argument[4], polynomial[4];
  FR_EACH_OF(n) argument[j] = fr_erf_far_argument(x[j]);
  fr_polynomials(polynomial, argument, n, kFrErfFar, FR_LENGTH(kFrErfFar));
  fr_exponentials(y, polynomial, n, false);
  FR_EACH_OF(n) argument[j] = x[j] * x[j];
  fr_polynomials(polynomial, argument, n, kFrErfNear, FR_LENGTH(kFrErfNear));
  FR_EACH_OF(n) y[j] = fr_erf_from(x[j], polynomial[j], y[j]);
}
