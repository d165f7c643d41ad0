// The dot of two packed operands, in vector registers. packing.h gives the operands' layout.

// These functions add to each lane of `sum` the products of the terms in the word `a` and in that
// lane's word of `b`. Words and sums are passed as floats whatever their type, since a cast can
// cost gcc a register. With builtins in place of asm, it would reload operands and spill sums.

// On Arm `a` is lane 0 of a register. Being volatile keeps gcc from loading every operand at once.
#define FR_BY_ELEMENT(instruction) __asm__ volatile(instruction : "+w"(sum) : "w"(b), "w"(a))
#define FR_BY_VECTOR(instruction) \
  __asm__(instruction " %2, %1, %0" : "+v"(sum) : "v"(fr_splat_f32(a)), "v"(b))

// VNNI takes `a` unsigned, so packing flips each sign bit of the left operand, which adds 128.
#if (FR_AVX512 && __AVX512VNNI__) || (FR_AVX2 && __AVXVNNI__)
enum { kFrI8PerWord = 4, kFrI8Flip = (i32)0x80808080 };
#elif FR_NEON && __ARM_FEATURE_DOTPROD
enum { kFrI8PerWord = 4, kFrI8Flip = 0 };
#elif FR_AVX512 || FR_AVX2 || (FR_V == 4 && __SSE2__)
enum { kFrI8PerWord = 2, kFrI8Flip = 0 };
#else
enum { kFrI8PerWord = 1, kFrI8Flip = 0 };
#endif

FR_INLINE vf32 fr_add_i8(vf32 sum, f32 a, vf32 b) {
#if FR_AVX512 && __AVX512VNNI__
  FR_BY_VECTOR("vpdpbusd");
#elif FR_AVX2 && __AVXVNNI__
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(fr_splat_f32(a)), "x"(b));
#elif FR_AVX512 || FR_AVX2
  vf32 pairs;
  __asm__("vpmaddwd %3, %2, %1\nvpaddd %1, %0, %0"
          : "+v"(sum), "=&v"(pairs)
          : "v"(fr_splat_f32(a)), "v"(b));
#elif FR_V == 4 && __SSE2__
  __asm__("pmaddwd %2, %1\npaddd %1, %0" : "+x"(sum), "+x"(b) : "x"(fr_splat_f32(a)));
#elif FR_NEON && __ARM_FEATURE_DOTPROD
  FR_BY_ELEMENT("sdot %0.4s, %1.16b, %2.4b[0]");
#elif FR_NEON
  FR_BY_ELEMENT("mla %0.4s, %1.4s, %2.s[0]");
#else
  sum = (vf32)((vu32)sum + (vu32)fr_splat_f32(a) * (vu32)b);
#endif
  return sum;
}

// `type` is kFrF32, kFrI8, or kFrBf16 for the instruction on pairs, which treats subnormals as 0.
FR_INLINE vf32 fr_add_products(vf32 sum, f32 a, vf32 b, int type) {
  if (type == kFrI8) return fr_add_i8(sum, a, b);
#if FR_AVX512 || FR_AVX2
  if (type == kFrBf16) FR_BY_VECTOR("vdpbf16ps");
  if (type == kFrF32) FR_BY_VECTOR("vfmadd231ps");
#elif FR_NEON
  FR_BY_ELEMENT("fmla %0.4s, %1.4s, %2.s[0]");
#else
  sum += a * b;
#endif
  return sum;
}

// One dot. Its operands' padding gives equal rows, equal columns and terms of 0, which it skips.
typedef struct {
  f32* out;         // i32 for i8 operands
  const f32* sums;  // a tile, which may be `out`, or null
  const void* a;
  const u32* b;
  int rows, columns;        // from each of these on, the product's rows or columns are alike
  int depth;                // the right operand is 0 from this term on
  const FrLoaded* next[4];  // the loads whose next windows to prefetch; any others are null
} FrDot;

// What is constant in a dot.
typedef struct {
  int rows, columns, depth;
  bool has_sums, a_borrowed;
  FrPacking packing;
} FrDotShape;

FR_INLINE bool fr_any_quad(FrQuad x) {
  const FR_VECTOR(u64, 2) halves = (FR_VECTOR(u64, 2))x;
  return halves[0] | halves[1];
}

// The first of the rows up to `last` that are all alike. `words` is a multiple of 4.
FR_OUTLINE int fr_first_alike(const void* a, bool borrowed, int last, int words) {
  const FrQuad* const model = (const FrQuad*)fr_tile_row(a, borrowed, last, 4 * words);
  FR_LOOP for (; last; --last) {
    const FrQuad* const row = (const FrQuad*)fr_tile_row(a, borrowed, last - 1, 4 * words);
    FrQuad differences = {0};
    FR_LOOP for (int n = 0; n < words / 4; ++n) differences |= row[n] ^ model[n];
    if (fr_any_quad(differences)) break;
  }
  return last;
}

// Whether the words from `first` on are finite. `exponents` has the exponent fields of a word.
FR_OUTLINE bool fr_is_finite_from(const void* a, bool borrowed, int rows, int first, int words,
                                  u32 exponents) {
  // Adding 1 to an exponent of all ones carries into its sign.
  const u32 ones = exponents & ~(exponents << 1), signs = exponents + ones;
  FrQuad carries = {0};
  FR_LOOP for (int r = 0; r < rows; ++r) {
    const FrQuad* const row = (const FrQuad*)fr_tile_row(a, borrowed, r, 4 * words);
    FR_LOOP for (int n = first / 4; n < words / 4; ++n) carries |= (row[n] & exponents) + ones;
  }
  return !fr_any_quad(carries & signs);
}

// Finds the padding that no load could tell of, as in the weights of an attention. Also keeps the
// whole depth if a skipped 0 would have met an infinity or a NaN.
FR_INLINE FrDot fr_trimmed(const FrDot* given, FrDotShape s) {
  const FrPacking p = s.packing;
  FrDot dot = *given;
  const int alike = fr_first_alike(dot.a, s.a_borrowed, fr_least(dot.rows, s.rows - 1), p.words);
  dot.rows = alike < s.rows - 1 ? alike : s.rows;
  if (p.type == kFrI8 || dot.depth == s.depth) return dot;
  const u32 exponents = p.per_word == 1 ? 0x7f800000 : p.type == kFrF16 ? 0x7c007c00 : 0x7f807f80;
  const int first = dot.depth / p.per_word;
  if (!fr_is_finite_from(dot.a, s.a_borrowed, alike + 1, first, p.words, exponents))
    dot.depth = s.depth;
  return dot;
}

FR_INLINE vf32 fr_add_sums(vf32 a, vf32 b, int type) {
  return type == kFrI8 ? (vf32)((vu32)a + (vu32)b) : a + b;
}

// Writes `product + sums` to the vector of the result that starts at element `at`.
FR_INLINE void fr_finish(const FrDot* dot, FrDotShape s, i64 at, vf32 product) {
  if (s.has_sums) product = fr_add_sums(product, FR_AT(f32, dot->sums + at), s.packing.type);
  FR_AT(f32, dot->out + at) = product;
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
        fr_finish(dot, s, r * s.columns + c, FR_AT(f32, product + c));
  }
}

// Prefetching. A dot spreads the next windows' cache lines evenly over its own work.

typedef struct {
  int share;  // lines in each turn
  i64 at;     // the next line's offset in the current row, which is the window's `start`
  FrAhead *window, windows[9];  // a window with no rows ends the list
} FrPrefetcher;

FR_OUTLINE void fr_plan_prefetches(FrPrefetcher* p, const FrLoaded* const loads[4], int turns) {
  int lines = 0;
  FrAhead* window = p->window = p->windows;
  for (int n = 0; n < 8 && loads[n / 2]; ++n) {
    *window = loads[n / 2]->ahead[n % 2];
    if (!window->rows) continue;
    if (window->stride == window->bytes) window->bytes *= window->rows, window->rows = 1;
    // The most by which a row starts after a line does.
    const int skew =
        window->stride % kFrLine && window->rows > 1 ? kFrLine - 1 : (u64)window->start % kFrLine;
    window->bytes = fr_round_up(window->bytes + skew, kFrLine);
    lines += window->rows * (window->bytes / kFrLine);
    ++window;
  }
  window->rows = 0;
  p->at = 0, p->share = (lines + turns - 1) / turns;
}

// Takes a turn. The lines go to the second level of cache, and leave the operands in the first.
FR_INLINE void fr_prefetch_some(FrPrefetcher* p) {
  FrAhead* const window = p->window;
  const char* row = window->start;
  i64 at = p->at, rows = window->rows;
  if (!rows) return;
  FR_LOOP for (int n = p->share; n; --n) {
    __builtin_prefetch(row + at, 0, 2);
    // A branch at the end of each row would often be mispredicted, between two long products.
    const i64 stays = (at + kFrLine - window->bytes) >> 63;
    at = (at + kFrLine) & stays, row += window->stride & ~stays, rows += ~stays;
    if (FR_RARELY(!rows)) {
      ++p->window;
      break;
    }
  }
  p->at = at, window->start = row, window->rows = rows;
}

// Register tiles

enum { kFrMaxTall = 8, kFrMaxVectors = 5, kFrShort = 4 };
// A float sum starts again from zero after this many terms. One long chain of additions would lose
// accuracy, most of all if the terms have one sign.
enum { kFrRun = 32 };

#define FR_EACH_SUM(r, v) \
  FR_UNROLL for (int r = 0; r < tall; ++r) FR_UNROLL for (int v = 0; v < vectors; ++v)

// Multiplies `tall` rows of `words` words, a multiple of 16 terms, by a panel. It is a function for
// each kind of register tile, since inside larger loops gcc would not keep all the sums in
// registers.
typedef void FrRegisterTile(vf32* products, const f32* const* rows, const vf32* panel, i64 words);

FR_INLINE void fr_register_tile(vf32* products, const f32* const* rows, const vf32* panel,
                                i64 words, int tall, int vectors, int type) {
  const f32* a[kFrMaxTall];
  FR_UNROLL for (int r = 0; r < tall; ++r) a[r] = rows[r];
  const int half_run = type == kFrBf16 ? kFrRun / 4 : kFrRun / 2;  // in words
  vf32 sums[kFrMaxTall][kFrMaxVectors];
  FR_EACH_SUM(r, v) products[r * vectors + v] = sums[r][v] = (vf32){0};
  i64 k = 0;
  FR_LOOP do {
    // The odd vectors end their runs halfway through those of the even ones. If all ended together,
    // the multipliers would stand idle meanwhile, for a tenth of the time.
    FR_UNROLL for (int ending = 1; ending >= 0; --ending) {
      const i64 end = type == kFrI8 ? words : k + half_run;
      FR_LOOP do {
        FR_UNROLL for (int twice = 0; twice < 2; ++twice, ++k, panel += vectors) {
          vf32 b[kFrMaxVectors];
          FR_UNROLL for (int v = 0; v < vectors; ++v) b[v] = panel[v];
          FR_EACH_SUM(r, v) { sums[r][v] = fr_add_products(sums[r][v], a[r][k], b[v], type); }
        }
      }
      while (k < end);
      if (type == kFrI8 || k == words) break;
      __asm__("" ::: "memory");  // the products belong in memory
      FR_EACH_SUM(r, v) {
        if (v % 2 == ending) products[r * vectors + v] += sums[r][v], sums[r][v] = (vf32){0};
      }
    }
  }
  while (k < words);
  __asm__("" ::: "memory");
  FR_EACH_SUM(r, v) {
    products[r * vectors + v] = fr_add_sums(products[r * vectors + v], sums[r][v], type);
  }
}

// What the flip of the left operand adds to each column's sums, negated.
FR_INLINE void fr_undo_flip(f32* start, const FrDot* dot, FrDotShape s) {
  const FrPacking p = s.packing;
  FR_LOOP for (int c = 0; c < fr_columns_needed(p, s.columns, dot->columns); c += FR_V) {
    const u32* const b = dot->b + fr_panel_offset(p, c);
    vf32 sums[4] = {0};
    FR_LOOP for (int k = 0; k < p.words; k += 4) {
      FR_UNROLL for (int j = 0; j < 4; ++j) {
        sums[j] = fr_add_i8(sums[j], fr_from_bits(kFrI8Flip), FR_AT(f32, b + (k + j) * p.wide));
      }
    }
    FR_AT(u32, start + c) = -((vu32)sums[0] + (vu32)sums[1] + (vu32)sums[2] + (vu32)sums[3]);
  }
}

// A register tile has `tall` rows, or kFrShort where that wastes fewer at the end.
FR_INLINE void fr_dot_in_vectors(const FrDot* given, FrDotShape s, int tall,
                                 FrRegisterTile tall_tile, FrRegisterTile short_tile) {
  const FrDot dot = fr_trimmed(given, s);
  const FrPacking p = s.packing;
  const int rows = fr_least(dot.rows + 1, s.rows), vectors = p.wide / FR_V;
  const int needed = fr_columns_needed(p, s.columns, dot.columns);
  const i64 words = fr_most(fr_round_up(dot.depth, 16), 16) / p.per_word;
  const bool is_flipped = p.type == kFrI8 && kFrI8Flip;
  vf32 products[kFrMaxTall * kFrMaxVectors], padding[256 / FR_V], start[256 / FR_V];
  if (is_flipped) fr_undo_flip((f32*)start, &dot, s);
  FrPrefetcher prefetcher;
  fr_plan_prefetches(&prefetcher, given->next, (rows + tall - 1) / tall * (needed / p.wide));
  FR_LOOP for (int top = 0, height; top < rows; top += height) {
    const int rest = rows - top;
    height = rest > 2 * kFrShort || (rest > kFrShort && rest <= tall) ? tall : kFrShort;
    const int count = fr_least(height, dot.rows - top);  // and the next row is padding
    const f32* a[kFrMaxTall];
    FR_LOOP for (int r = 0; r < height; ++r) {
      a[r] = (const f32*)fr_tile_row(dot.a, s.a_borrowed, fr_least(top + r, rows - 1), 4 * p.words);
    }
    const u32* panel = dot.b;
    FR_LOOP for (i64 left = 0; left < s.columns; left += p.wide) {
      if (FR_LIKELY(left < needed)) {
        fr_prefetch_some(&prefetcher);
        (height == tall ? tall_tile : short_tile)(products, a, (const vf32*)panel, words);
        panel += fr_panel_offset(p, p.wide);
        FR_LOOP for (int n = 0; n < is_flipped * height * vectors; n += vectors) {
          FR_UNROLL for (int v = 0; v < vectors; ++v) {
            products[n + v] = fr_add_sums(products[n + v], start[left / FR_V + v], kFrI8);
          }
        }
      }
      const i64 at = (i64)top * s.columns + left;
      const FrDot block = {dot.out + at, s.has_sums ? dot.sums + at : 0};
      FR_UNROLL for (int r = 0; r < tall; ++r) {
        if (FR_UNLIKELY(r == count)) break;
        FR_UNROLL for (int v = 0; v < vectors; ++v) {
          fr_finish(&block, s, r * s.columns + v * FR_V, products[r * vectors + v]);
        }
      }
      if (FR_LIKELY(count == height)) continue;
      FR_UNROLL for (int v = 0; v < vectors; ++v) {
        padding[left / FR_V + v] = products[count * vectors + v];
      }
    }
  }
  fr_finish_padding(&dot, s, dot.rows, (const f32*)padding);
}
