// The dot of two packed operands, in vector registers. packing.h gives the operands' layout.

// fr_add_i8 adds to each lane the products of the kFrI8PerWord terms in a word of `a` and of `b`.
// VNNI takes `a` unsigned, so packing flips each sign bit of the left operand, which adds 128.
#if (FR_AVX512 && __AVX512VNNI__) || (FR_AVX2 && __AVXVNNI__)
enum { kFrI8PerWord = 4, kFrI8Flip = (i32)0x80808080 };
FR_INLINE vu32 fr_add_i8(vu32 sum, vu32 a, vu32 b) {
#if FR_AVX512
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
  return sum;
}
#elif FR_AVX512 || FR_AVX2 || (FR_V == 4 && __SSE2__)
enum { kFrI8PerWord = 2, kFrI8Flip = 0 };
FR_INLINE vu32 fr_add_i8(vu32 sum, vu32 a, vu32 b) {
  // The addition is here too, or gcc would reorder the additions, and run out of registers.
#if FR_AVX512
  __asm__("vpmaddwd %3, %2, %1\nvpaddd %1, %0, %0" : "+v"(sum), "=&v"(a) : "v"(a), "v"(b));
#elif FR_AVX2
  __asm__("vpmaddwd %3, %2, %1\nvpaddd %1, %0, %0" : "+x"(sum), "=&x"(a) : "x"(a), "x"(b));
#else
  __asm__("pmaddwd %2, %1\npaddd %1, %0" : "+x"(sum), "+x"(a) : "x"(b));
#endif
  return sum;
}
#elif FR_NEON && __ARM_FEATURE_DOTPROD
enum { kFrI8PerWord = 4, kFrI8Flip = 0 };
FR_INLINE vu32 fr_add_i8(vu32 sum, vu32 a, vu32 b) {
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}
#else
enum { kFrI8PerWord = 1, kFrI8Flip = 0 };
FR_INLINE vu32 fr_add_i8(vu32 sum, vu32 a, vu32 b) { return sum + a * b; }
#endif

// Sums are kept as floats whatever their type, since a cast in a loop can cost gcc a register.
FR_INLINE vf32 fr_add_products(vf32 sum, vf32 a, vf32 b, int type) {
  if (type == kFrI8) return (vf32)fr_add_i8((vu32)sum, (vu32)a, (vu32)b);
#if FR_AVX512 || FR_AVX2 || FR_NEON
#if __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, sum);
#else
  return fr_vfma(a, b, sum);
#endif
#else
  return a * b + sum;
#endif
}

// One dot. Its operands' padding gives equal rows, equal columns and terms of 0, which it skips.
typedef struct {
  f32* out;          // i32 for i8 operands
  const void* sums;  // a tile, which may be `out`, or null
  const void* a;
  const u32* b;
  int rows, columns;        // from each of these on, the product's rows or columns are alike
  int depth;                // the terms from here on are 0
  const FrLoaded* next[4];  // the loads whose next windows to prefetch; any others are null
} FrDot;

// What is constant in a dot.
typedef struct {
  int rows, columns;
  bool has_sums, sums_borrowed, a_borrowed;
  FrPacking packing;
} FrDotShape;

// Writes `product + sums` to a vector of the result.
FR_INLINE void fr_finish(const FrDot* dot, FrDotShape s, int row, int column, vf32 product) {
  if (s.has_sums) {
    const char* const sums = fr_tile_row(dot->sums, s.sums_borrowed, row, s.columns * sizeof(f32));
    const vf32 sum = FR_AT(f32, (const f32*)sums + column);
    product = s.packing.type == kFrI8 ? (vf32)((vu32)product + (vu32)sum) : product + sum;
  }
  FR_AT(f32, dot->out + (i64)row * s.columns + column) = product;
}

// Finishes the rows from `first` on, all of which have this product. It is zero unless the padding
// is not, or the right operand has an infinity or a NaN.
FR_INLINE void fr_finish_padding(const FrDot* dot, FrDotShape s, int first, const f32* product) {
  if (first >= s.rows) return;
  vu32 any = {0};
  FR_LOOP for (int c = 0; c < s.columns; c += FR_V) any |= FR_AT(u32, product + c);
  if (dot->sums == dot->out && !fr_bits(any != 0)) return;
  FR_LOOP for (int r = first; r < s.rows; ++r) {
    FR_LOOP for (int c = 0; c < s.columns; c += FR_V)
        fr_finish(dot, s, r, c, FR_AT(f32, product + c));
  }
}

// Prefetching. A dot spreads the next windows' cache lines evenly over its own work.

typedef struct {
  u64 at, end;                  // what is left of the current row
  int share;                    // lines in each turn
  FrAhead *window, windows[9];  // a window with no rows ends the list
} FrPrefetcher;

FR_OUTLINE void fr_plan_prefetches(FrPrefetcher* p, const FrLoaded* const loads[4], int turns) {
  int lines = 0;
  FrAhead* window = p->window = p->windows;
  FR_LOOP for (int n = 0; n < 8 && loads[n / 2]; ++n) {
    *window = loads[n / 2]->ahead[n % 2];
    if (!window->rows) continue;
    if (window->stride == window->bytes) window->bytes *= window->rows, window->rows = 1;
    const int skew = ((u64)window->start | window->stride) % kFrLine != 0;
    lines += window->rows * ((window->bytes + kFrLine - 1) / kFrLine + skew);
    ++window;
  }
  window->rows = 0;
  p->at = p->end = 0, p->share = (lines + turns - 1) / turns;
}

// Takes a turn. The lines go to the second level of cache, and leave the operands in the first.
FR_INLINE void fr_prefetch_some(FrPrefetcher* p) {
  u64 at = p->at, end = p->end;
  FR_LOOP for (int n = p->share; n; --n, at += kFrLine) {
    if (at >= end) {
      FrAhead* const window = p->window;
      if (!window->rows) break;
      at = (u64)window->start & -kFrLine, end = (u64)window->start + window->bytes;
      window->start += window->stride;
      if (!--window->rows) ++p->window;
    }
    __builtin_prefetch((const void*)at, 0, 2);
  }
  p->at = at, p->end = end;
}

// Register tiles

enum { kFrMaxTall = 8, kFrMaxVectors = 5, kFrShort = 4 };

// Multiplies `tall` rows from `top` on by every panel. The last row's product also goes to `last`.
// Each column's sums start from `start`, if the left operand is flipped.
FR_INLINE void fr_multiply_rows(const FrDot* dot, FrDotShape s, int top, int tall, f32* last,
                                const f32* start, FrPrefetcher* prefetcher) {
  const FrPacking p = s.packing;
  const int vectors = p.wide / FR_V, count = dot->rows - top;
  const int alike = fr_columns_needed(p, s.columns, dot->columns);
  const i64 words = fr_most(fr_round_up(dot->depth, 16), 16) / p.per_word;
  const f32* a[kFrMaxTall];
  FR_UNROLL for (int r = 0; r < tall; ++r) {
    const int row = fr_least(top + r, fr_least(dot->rows, s.rows - 1));
    a[r] = (const f32*)fr_tile_row(dot->a, s.a_borrowed, row, p.words * sizeof(u32));
  }
  FR_LOOP for (int left = 0; left < s.columns;) {
    fr_prefetch_some(prefetcher);
    vf32 sums[kFrMaxTall][kFrMaxVectors];
    FR_UNROLL for (int r = 0; r < tall; ++r) {
      FR_UNROLL for (int v = 0; v < vectors; ++v) {
        sums[r][v] = p.type == kFrI8 && kFrI8Flip ? FR_AT(f32, start + left + v * FR_V) : (vf32){0};
      }
    }
    const vf32* b = (const vf32*)(dot->b + fr_panel_offset(p, left));
    i64 k = 0;
    FR_LOOP do {
      FR_UNROLL for (int twice = 0; twice < 2; ++twice, ++k, b += vectors) {
        FR_UNROLL for (int r = 0; r < tall; ++r) {
          const vf32 word = fr_splat_f32(a[r][k]);
          FR_UNROLL for (int v = 0; v < vectors; ++v) {
            sums[r][v] = fr_add_products(sums[r][v], word, b[v], p.type);
          }
        }
      }
    }
    while (k < words);
    FR_LOOP do {
      FR_UNROLL for (int r = 0; r < tall; ++r) {
        if (FR_UNLIKELY(r >= count)) break;
        FR_UNROLL for (int v = 0; v < vectors; ++v) {
          fr_finish(dot, s, top + r, left + v * FR_V, sums[r][v]);
        }
      }
      FR_UNROLL for (int v = 0; v < vectors; ++v) FR_AT(f32, last + left + v * FR_V) =
          sums[tall - 1][v];
      left += p.wide;
    }
    while (FR_UNLIKELY(left >= alike && left < s.columns));
  }
}

// What the flip of the left operand adds to each column's sums, negated.
FR_INLINE void fr_undo_flip(f32* start, const FrDot* dot, FrDotShape s) {
  const FrPacking p = s.packing;
  FR_LOOP for (int c = 0; c < fr_columns_needed(p, s.columns, dot->columns); c += FR_V) {
    const u32* const b = dot->b + fr_panel_offset(p, c);
    vu32 sums[4] = {0};
    FR_LOOP for (int k = 0; k < p.words; k += 4) {
      FR_UNROLL for (int j = 0; j < 4; ++j) {
        sums[j] = fr_add_i8(sums[j], fr_splat_u32(kFrI8Flip), FR_AT(u32, b + (k + j) * p.wide));
      }
    }
    FR_AT(u32, start + c) = -(sums[0] + sums[1] + sums[2] + sums[3]);
  }
}

// A register tile has `tall` rows, or kFrShort where that wastes fewer at the end.
FR_INLINE void fr_dot_in_vectors(const FrDot* given, FrDotShape s, int tall) {
  const FrDot dot = *given;
  const int rows = fr_least(dot.rows + 1, s.rows);
  const int panels = fr_columns_needed(s.packing, s.columns, dot.columns) / s.packing.wide;
  f32 last[256] __attribute__((aligned(64))), start[256] __attribute__((aligned(64)));
  if (s.packing.type == kFrI8 && kFrI8Flip) fr_undo_flip(start, &dot, s);
  FrPrefetcher prefetcher;
  fr_plan_prefetches(&prefetcher, given->next, (rows + tall - 1) / tall * panels);
  FR_LOOP for (int top = 0; top < rows;) {
    const int rest = rows - top;
    if (tall == kFrShort || rest > 2 * kFrShort || (rest > kFrShort && rest <= tall)) {
      fr_multiply_rows(&dot, s, top, tall, last, start, &prefetcher);
      top += tall;
    } else {
      fr_multiply_rows(&dot, s, top, kFrShort, last, start, &prefetcher);
      top += kFrShort;
    }
  }
  fr_finish_padding(&dot, s, dot.rows, last);
}
