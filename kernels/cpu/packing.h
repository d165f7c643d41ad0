// Lays out the operands of a dot, and decodes quantized tiles.
//
// A *word* is the 32 bits that one lane multiplies at once: `per_word` successive terms of a sum.
// One float in a word is an f32. One or two i8 are extended to fill it. Two 16-bit floats, or four
// i8, are as they are in memory.
//
// A left operand is rows of words. A right operand is *panels* of `wide` columns, each of which has
// a row for each word of the depth.

enum { kFrF32, kFrF16, kFrBf16, kFrI8 };  // an operand's type
enum { kFrInt8, kFrInt4, kFrFp8 };        // a quantized format
enum { kFrBlock = 32 };                   // quantized values that share a scale

FR_INLINE int fr_size_of(int type) { return type == kFrF32 ? 4 : type == kFrI8 ? 1 : 2; }

// The shape of a packed operand. `words` is at least the depth's, and any more are zero.
typedef struct {
  int type, per_word, words, wide;
} FrPacking;

// Where the panels have word 0 of a column. A spare row keeps the panels in different cache sets.
FR_INLINE int fr_panel_offset(FrPacking p, int column) {
  return (unsigned)column / p.wide * (p.words + 1) * p.wide + (unsigned)column % p.wide;
}

// The columns to pack and multiply, if those from `distinct` on are alike: one panel of those.
FR_INLINE int fr_columns_needed(FrPacking p, int columns, int distinct) {
  return fr_least(columns, fr_round_up(distinct, p.wide) + p.wide);
}

FR_INLINE void fr_zero_words(u32* column, FrPacking p, int first) {
  FR_LOOP for (int k = first; k < p.words; ++k) FR_AT(u32, column + k * p.wide) = (vu32){0};
}

// FR_V elements, each in the low bits of a lane as a word would have it.
FR_INLINE vu32 fr_load_terms(const char* at, FrPacking p) {
  if (p.type == kFrF32) return FR_AT(u32, at);
  if (p.type == kFrI8) return (vu32)fr_widen_i8(FR_AT(i8, at)) & ~0u >> (32 - 32 / p.per_word);
  if (p.type == kFrF16 && p.per_word == 1) return (vu32)fr_from_halves(FR_AT(u16, at));
  return fr_widen_u16(FR_AT(u16, at)) << (p.per_word == 1 ? 16 : 0);
}

// Packs the first `count` rows of a left operand, and flips the bits `flip` of each word.
FR_INLINE void fr_pack_rows(u32* out, const void* tile, int count, bool borrowed, int depth,
                            FrPacking p, u32 flip) {
  const int size = fr_size_of(p.type), words = depth / p.per_word;
  FR_LOOP for (int r = 0; r < count; ++r, out += p.words) {
    const char* const row = fr_tile_row(tile, borrowed, r, depth * size);
    if (p.per_word == 1) {
      _Pragma("GCC unroll 2") for (int k = 0; k < depth; k += FR_V) {
        FR_AT(u32, out + k) = fr_load_terms(row + k * size, p);
      }
    } else if (p.per_word * size < 4) {
      typedef i8 Bytes __attribute__((vector_size(16), aligned(1)));
      typedef i16 Shorts __attribute__((vector_size(32), aligned(1)));
      FR_LOOP for (int k = 0; k < depth / 16; ++k) {
        ((Shorts*)out)[k] = FR_CONVERT(((const Bytes*)row)[k], Shorts);
      }
    } else if (flip) {
      FR_LOOP for (int k = 0; k < words / 4; ++k)((FrQuad*)out)[k] = ((const FrQuad*)row)[k] ^ flip;
    } else {
      fr_copy_row((char*)out, row, depth * size);
    }
    __builtin_memset(out + words, 0, (p.words - words) * sizeof *out);
  }
}

// Packs a right operand of (depth, columns).
FR_INLINE void fr_pack_panels(u32* out, const void* tile, int distinct, bool borrowed, int depth,
                              int columns, FrPacking p) {
  const int size = fr_size_of(p.type), needed = fr_columns_needed(p, columns, distinct);
  FR_LOOP for (int k = 0; k < depth / p.per_word; ++k) {
    const char* rows[4];
    FR_UNROLL for (int j = 0; j < p.per_word; ++j) {
      rows[j] = fr_tile_row(tile, borrowed, k * p.per_word + j, columns * size);
    }
    u32* to = out + k * p.wide;
    FR_LOOP for (int left = 0; left < needed; left += p.wide, to += fr_panel_offset(p, p.wide)) {
      FR_UNROLL for (int c = 0; c < p.wide; c += FR_V) {
        vu32 word = {0};
        FR_UNROLL for (int j = 0; j < p.per_word; ++j) {
          word |= fr_load_terms(rows[j] + (left + c) * size, p) << 32 / p.per_word * j;
        }
        FR_AT(u32, to + c) = word;
      }
    }
  }
  for (int c = 0; c < needed; c += FR_V) {
    fr_zero_words(out + fr_panel_offset(p, c), p, depth / p.per_word);
  }
}

// Field `n` of each lane, whose fields have `bits` each, with its sign.
FR_INLINE vi32 fr_signed_field(vu32 x, int n, int bits) {
  return (vi32)(x << (32 - bits * (n + 1))) >> (32 - bits);
}

// Word `n` of those that 32 bits of memory become.
FR_INLINE vu32 fr_word_of(vu32 x, int n, FrPacking p) {
  if (p.per_word * fr_size_of(p.type) == 4) return x;
  if (p.type == kFrBf16) return n ? x & 0xffff0000 : x << 16;
  if (p.type == kFrF16) return (vu32)fr_vhalf_to_float(x >> 16 * n);
  if (p.per_word == 1) return (vu32)fr_signed_field(x, n, 8);
#if FR_AVX512 || FR_AVX2
  // Moves two bytes to the tops of their halves of the word, and shifts them back down.
#define FR_TWO_BYTES(lane, n) (((lane) % 4 * 4 + 2 * (n)) * 0x01010101 + 0x01000000)
  __asm__("vpshufb %2, %1, %0" : "=v"(x) : "v"(x), "v"((vu32){FR_EACH(FR_TWO_BYTES, n)}));
  return (vu32)((FR_VECTOR(i16, 2 * FR_V)) x >> 8);
#endif
  return ((vu32)fr_signed_field(x, 2 * n, 8) & 0xffff) | (vu32)fr_signed_field(x, 2 * n + 1, 8)
                                                             << 16;
}

// Packs a right operand from its transpose, of (columns, depth). The transposition comes before any
// widening, when there are fewer words to move.
FR_INLINE void fr_pack_transposed(u32* out, const void* tile, int distinct, bool borrowed,
                                  int depth, int columns, FrPacking p) {
  const int size = fr_size_of(p.type), growth = 4 / size / p.per_word;
  const int needed = fr_columns_needed(p, columns, distinct);
  FR_LOOP for (int c = 0; c < needed; c += FR_V) {
    const char* rows[FR_V];
    fr_list_rows(rows, tile, borrowed, c, depth * size);
    u32 *const column = out + fr_panel_offset(p, c), *to = column;
    FR_LOOP for (int offset = 0; offset < depth * size; offset += sizeof(FrQuad)) {
      vu32 words[4];
      fr_load_across(words, rows, offset);
      FR_UNROLL for (int j = 0; j < 4 * growth; ++j, to += p.wide) {
        FR_AT(u32, to) = fr_word_of(words[j / growth], j % growth, p);
      }
    }
    fr_zero_words(column, p, depth / p.per_word);
  }
}

// Quantized tiles. docs/quantization.md gives the formats.

FR_INLINE int fr_code_bits(int format) { return format == kFrInt4 ? 4 : 8; }
FR_INLINE int fr_scale_size(int format) { return format == kFrFp8 ? 1 : 2; }

// Code `n` of each lane, before scaling.
FR_INLINE vf32 fr_decode(vu32 codes, int n, int format) {
  // The fields move into an f32's, whose exponent bias is 120 more than FP8's.
  if (format == kFrFp8)
    return (vf32)((vi32)(codes << (24 - 8 * n)) >> 4 & (i32)0x87f00000) * 0x1p120f;
#if FR_AVX512
  if (format == kFrInt4) {
    vf32 values = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    __asm__("vpermps %2, %1, %0" : "=v"(values) : "v"(codes >> 4 * n), "v"(values));
    return values;
  }
#endif
  return FR_CONVERT(fr_signed_field(codes, n, fr_code_bits(format)), vf32);
}

FR_INLINE u32 fr_scale_bits(const char* row, int block, int format) {
  return format == kFrFp8 ? ((const u8*)row)[block] : ((const u16*)row)[block];
}

// FP8's scale is an f32's exponent field, in which 0 means the subnormal 2^-127.
FR_INLINE vf32 fr_decode_scales(vu32 bits, int format) {
  if (format != kFrFp8) return fr_vhalf_to_float(bits);
  return (vf32)(bits << 23 | ((vu32)(bits == 0) & 1 << 22));
}

// The bits of x in a float type.
FR_INLINE vu32 fr_rounded(vf32 x, int type) {
  return type == kFrF32 ? (vu32)x : type == kFrF16 ? fr_vfloat_to_half(x) : fr_vfloat_to_bfloat(x);
}

FR_INLINE void fr_store_rounded(void* to, vf32 x, int type) {
  if (type == kFrF32) return (void)(FR_AT(f32, to) = x);
#if FR_AVX512 || FR_AVX2
  if (type == kFrF16) {
    __asm__("vcvtps2ph $0, %1, %0" : "=m"(FR_AT(u16, to)) : "v"(x));
    return;
  }
#endif
#if FR_AVX512 && __AVX512BF16__
  enum { kSubnormal = 0x20 };  // a class of number, which this conversion would flush
  if (FR_LIKELY(!__builtin_ia32_fpclassps512_mask(x, kSubnormal, -1))) {
    vu16 halves;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
    return (void)(FR_AT(u16, to) = halves);
  }
#endif
  FR_AT(u16, to) = fr_narrow_u16(fr_rounded(x, type));
}

// Decodes any window into a tile, fetching one element at a time. Both windows count values.
FR_INLINE void fr_decode_slowly(char* out, FrLoaded* loaded, const FrWindow* codes,
                                const FrWindow* scales, int rows, int columns, int format,
                                int type) {
  FR_LOOP for (int at = 0; at < rows * columns; at += FR_V) {
    const u64 row = fr_row_number(codes, at / columns);
    u32 code[FR_V], scale[FR_V];
    FR_LOOP for (int l = 0; l < FR_V; ++l) {
      const u64 column = (u64)codes->left + at % columns + l, bit = column * fr_code_bits(format);
      code[l] = scale[l] = 0;
      if (row >= codes->rows || column >= codes->columns) continue;
      code[l] =
          *(const u8*)fr_element(codes, row, format == kFrInt4 ? column / 2 : column) >> bit % 8;
      scale[l] = fr_scale_bits(fr_element(scales, row, column / kFrBlock), 0, format);
    }
    const vf32 x =
        fr_decode(FR_AT(u32, code), 0, format) * fr_decode_scales(FR_AT(u32, scale), format);
    if (columns > 1) {
      fr_store_rounded(out + at * fr_size_of(type), x, type);
    } else {
      const u32 bits = fr_rounded(x, type)[0];
      __builtin_memcpy(out + at * fr_size_of(type), &bits, fr_size_of(type));
      at -= FR_V - 1;
    }
  }
  *loaded = (FrLoaded){rows, columns};
}

// Whether a window is whole blocks, with contiguous rows. Any other is decoded slowly.
FR_INLINE bool fr_is_in_blocks(const FrWindow* codes, const FrWindow* scales, int columns,
                               int format) {
  return (codes->left | codes->columns | columns) % kFrBlock == 0 && codes->column_stride == 1 &&
         scales->column_stride == fr_scale_size(format);
}

// The planes of such a window, as two borrowed tiles.
typedef struct {
  const char **codes, **scales;
} FrPlanes;

// `room` is for the two tiles, and has two tables and `2 * rows * columns` bytes.
FR_INLINE FrPlanes fr_borrow_planes(char* room, FrLoaded* loaded, const FrWindow* codes,
                                    const FrWindow* scales, int rows, int columns, int format,
                                    int motion) {
  const int per_byte = 8 / fr_code_bits(format), table = fr_round_up(rows * sizeof(char*), kFrLine);
  const int blocks = columns / kFrBlock, size = fr_scale_size(format);
  const FrPlanes planes = {(void*)room, (void*)(room + table + rows * columns)};
  FrWindow bytes = *codes, factors = *scales;
  bytes.left /= per_byte, bytes.columns /= per_byte;
  factors.left /= kFrBlock, factors.columns /= kFrBlock;
  FrLoaded of_scales;
  fr_load_tile(planes.codes, loaded, &bytes, 0, true, rows, columns / per_byte, 1, motion);
  const int fill = format == kFrFp8 ? 127 : 0;  // not a subnormal, which is slow to multiply
  fr_load_tile(planes.scales, &of_scales, &factors, fill, true, rows, blocks, size, motion);
  loaded->columns *= per_byte, loaded->ahead[1] = of_scales.ahead[0];
  return planes;
}

#define FR_HALF_LANE(lane, x) ((lane) / 2)
#define FR_NIBBLE_SHIFT(lane, x) ((lane) % 2 * 4)

// FR_V successive codes, one in the low bits of each lane.
FR_INLINE vu32 fr_load_codes(const char* row, int column, int format) {
  if (format != kFrInt4) return fr_widen_u8(FR_AT(u8, row + column));
  u64 bytes = 0;
  __builtin_memcpy(&bytes, row + column / 2, FR_V / 2);
  const FR_VECTOR(u64, 2) padded = {bytes};
  const vu32 pairs = fr_widen_u8(FR_AT(u8, &padded));
  return FR_SHUFFLE(pairs, pairs, FR_HALF_LANE, 0) >> (vu32){FR_EACH(FR_NIBBLE_SHIFT, 0)};
}

FR_INLINE void fr_dequantize(char* out, FrLoaded* loaded, char* room, const FrWindow* codes,
                             const FrWindow* scales, int rows, int columns, int format, int type,
                             int motion) {
  if (FR_UNLIKELY(!fr_is_in_blocks(codes, scales, columns, format))) {
    return fr_decode_slowly(out, loaded, codes, scales, rows, columns, format, type);
  }
  const FrPlanes planes =
      fr_borrow_planes(room, loaded, codes, scales, rows, columns, format, motion);
  FR_LOOP for (int r = 0; r < rows; ++r) {
    const char *const row = planes.codes[r], *const factors = planes.scales[r];
    FR_LOOP for (int left = 0; left < columns; left += kFrBlock) {
      const vu32 bits = fr_splat_u32(fr_scale_bits(factors, left / kFrBlock, format));
      const vf32 scale = fr_decode_scales(bits, format);
      FR_UNROLL for (int c = 0; c < kFrBlock; c += FR_V, out += FR_V * fr_size_of(type)) {
        const vf32 values = fr_decode(fr_load_codes(row, left + c, format), 0, format);
        fr_store_rounded(out, values * scale, type);
      }
    }
  }
}

// A word of values that are rounded to the operand's type. `second` counts if a word has two.
FR_INLINE vu32 fr_word_from(vf32 first, vf32 second, FrPacking p) {
#if FR_AVX512 && __AVX512BF16__
  // This conversion flushes subnormals, as does each instruction that multiplies such pairs.
  if (p.per_word == 2 && p.type == kFrBf16) {
#define FR_PAIRED(lane, x) ((lane) | ((lane) + FR_V) << 16)
    vu32 word;
    __asm__("vcvtne2ps2bf16 %1, %2, %0\nvpermw %0, %3, %0"
            : "=&v"(word)
            : "v"(first), "v"(second), "v"((vu32){FR_EACH(FR_PAIRED, 0)}));
    return word;
  }
#endif
  const vu32 bits = fr_rounded(first, p.type);
  if (p.per_word == 2) return bits | fr_rounded(second, p.type) << 16;
  return p.type == kFrF32 ? bits : fr_word_of(bits, 0, p);
}

// Packs a right operand from its quantized transpose, whose window `fr_is_in_blocks`. The codes are
// transposed before they are decoded, so each lane has a scale of its own.
FR_INLINE void fr_pack_quantized(u32* out, FrLoaded* loaded, char* room, const FrWindow* codes,
                                 const FrWindow* scales, int depth, int columns, int format,
                                 FrPacking p, int motion) {
  const int per_lane = 32 / fr_code_bits(format), bytes = depth * fr_code_bits(format) / 8;
  const FrPlanes planes =
      fr_borrow_planes(room, loaded, codes, scales, columns, depth, format, motion);
  const int needed = fr_columns_needed(p, columns, loaded->rows);
  FR_LOOP for (int c = 0; c < needed; c += FR_V) {
    vu32 factors[256 / kFrBlock];
    FR_LOOP for (int l = 0; l < FR_V; ++l) {
      FR_UNROLL for (int block = 0; block < depth / kFrBlock; ++block) {
        ((u32*)(factors + block))[l] = fr_scale_bits(planes.scales[c + l], block, format);
      }
    }
    const char* rows[FR_V];
    fr_list_rows(rows, planes.codes, true, c, 0);
    u32* to = out + fr_panel_offset(p, c);
    FR_LOOP for (unsigned offset = 0; offset < bytes; offset += sizeof(FrQuad)) {
      vu32 words[4];
      fr_load_across(words, rows, offset);
      const vf32 scale = fr_decode_scales(factors[offset / 4 * per_lane / kFrBlock], format);
      FR_LOOP for (int j = 0; j < 4; ++j) {
        const vu32 word = words[j];
        FR_UNROLL for (int n = 0; n < per_lane; n += p.per_word, to += p.wide) {
          const vf32 second = fr_decode(word, n + p.per_word - 1, format) * scale;
          FR_AT(u32, to) = fr_word_from(fr_decode(word, n, format) * scale, second, p);
        }
      }
    }
  }
}

// The same from a tile that `fr_decode_slowly` made, one element at a time.
FR_INLINE void fr_pack_decoded(u32* out, const char* tile, int depth, int columns, FrPacking p) {
  FR_LOOP for (int c = 0; c < columns; ++c) {
    FR_LOOP for (int k = 0; k < depth / p.per_word; ++k) {
      const int size = p.per_word * fr_size_of(p.type);
      u32 bits = 0;
      __builtin_memcpy(&bits, tile, size);
      out[fr_panel_offset(p, c) + k * p.wide] = fr_word_of(fr_splat_u32(bits), 0, p)[0];
      tile += size;
    }
  }
}

FR_INLINE void fr_dequantize_panels(u32* out, FrLoaded* loaded, char* room, const FrWindow* codes,
                                    const FrWindow* scales, int depth, int columns, int format,
                                    FrPacking p, int motion) {
  if (FR_LIKELY(fr_is_in_blocks(codes, scales, depth, format))) {
    return fr_pack_quantized(out, loaded, room, codes, scales, depth, columns, format, p, motion);
  }
  fr_decode_slowly(room, loaded, codes, scales, columns, depth, format, p.type);
  fr_pack_decoded(out, room, depth, columns, p);
}
