// Decodes tiles of quantized values.

// A byte times this has one of its two INT4 codes at the bottom of each half.
constexpr u32 kFrSpread = 0x1001;

// A pair of the bf16 in the upper half of x.
FR_INLINE u32 fr_upper_twice(f32 x) {
  u32 pair;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }"
      : "=r"(pair)
      : "r"(fr_to_bits(x)));
  return pair;
}

template <FrFormat Format>
FR_INLINE f32 fr_scaled(u32 code, u32 scale) {
  if (Format != kFrFp8) return fr_half_to_float(code) * fr_half_to_float(scale);
  // The scale is an f32's exponent field. A field of 0 means the subnormal 2^-127.
  return fr_half_to_float(code) * 256 * fr_from_bits(max(scale << 23, 1u << 22));
}

// Sets the slots j and j + 1 from two codes, which are as for `fr_codes_as`.
template <FrFormat Format, FrHalf Half, class Fragment>
FR_INLINE void fr_decode_pair(Fragment& result, int i, int j, u32 bits, u32 scale) {
  const u32 codes = fr_codes_as<Format, kFrF16>(bits);
  const f32 low = fr_scaled<Format>(codes, scale), high = fr_scaled<Format>(codes >> 16, scale);
  if constexpr (!Fragment::kPacked) {
    result.at[i][j] = low, result.at[i][j + 1] = high;
  } else if constexpr (Format != kFrFp8 && Half == kFrF16) {
    result.pairs[i][j / 2] = fr_fma_pair<kFrF16>(codes, scale * 0x10001);
  } else if constexpr (Format == kFrInt4) {
    // The scale is the sum of two bf16. A code times the smaller is exact, so this rounds once.
    const u32 code = fr_codes_as<Format, kFrBf16>(bits);
    const f32 whole = fr_half_to_float(scale);
    // Rounding down makes a difference of 0 negative, which then leaves the sign of a zero alone.
    const f32 rest = __fsub_rd(whole, fr_from_bits(fr_to_bits(whole) & 0xffff0000));
    const u32 large = fr_upper_twice(whole), small = fr_upper_twice(rest);
    result.pairs[i][j / 2] = fr_fma_pair<kFrBf16>(code, large, fr_fma_pair<kFrBf16>(code, small));
  } else {
    result.pairs[i][j / 2] = fr_round_pair<Half>(low, high);
  }
}

// Decodes staged planes whose first column starts a block. `Half` is unused for an f32 result.
template <FrFormat Format, FrHalf Half, class Fragment, class Codes, class Scales>
FR_INLINE void fr_decode(Fragment& result, Codes codes, Scales scales) {
  // The four lanes of a row read the same 16 bytes, and each selects its own.
  constexpr int kSlotsPerChunk = Format == kFrInt4 ? 8 : 4;
  const u32 lane = fr_thread() % 4;
  FR_EACH_SLOT(Fragment, kSlotsPerChunk) {
    const u32 row = fr_tile_row<Fragment::kM>(i),
              scale = fr_shared<typename Scales::Element>(scales.element(row, j / 8));
    const auto chunk = fr_shared<FrVector<u32, 4>>(codes.at(row, j / kSlotsPerChunk * 16));
    FR_UNROLL for (int pair = 0; pair < kSlotsPerChunk / 2; ++pair) {
      u32 bits;
      if constexpr (Format == kFrInt4) {
        // One instruction selects a byte and multiplies it, but only from a fixed half of a word.
        const u32 halves =
            __byte_perm(chunk.at[pair & ~1], chunk.at[pair | 1], lane < 2 ? 0x5410 : 0x7632);
        const u32 factors = kFrSpread << lane % 2 * 16;
        bits = pair % 2 ? __dp2a_hi(factors, halves, 0u) : __dp2a_lo(factors, halves, 0u);
      } else {
        bits = __byte_perm(chunk.at[2 * pair], chunk.at[2 * pair + 1], 0x0100 + 0x0202 * lane);
      }
      fr_decode_pair<Format, Half>(result, i, j + 2 * pair, bits, scale);
    }
  }
}

// Reads each value from global memory by itself, for a tile at any column.
template <FrFormat Format, FrHalf Half, class Fragment, class Codes, class Scales, class Rows>
FR_INLINE void fr_dequantize(Fragment& result, Codes codes, Scales scales, const Rows& rows) {
  FrFragment<f32, Fragment::kM, Fragment::kN> values;
  FR_EACH_SLOT(Fragment, 1) {
    const FrIndex row = rows.at[i][0], column = codes.column(fr_tile_column<Fragment::kN>(j));
    const bool inside = codes.has(row, column);
    const u32 byte = inside ? u8(codes.at(row, Format == kFrInt4 ? column >> 1 : column)) : 0;
    const u32 scale = inside ? scales.at(row, column >> 5) : 0;
    const u32 pair = fr_codes_as<Format, kFrF16>(Format == kFrInt4 ? byte * kFrSpread : byte);
    values.at[i][j] = fr_scaled<Format>(Format == kFrInt4 && column & 1 ? pair >> 16 : pair, scale);
  }
  if constexpr (Fragment::kHalves) {
    fr_round<Half>(result, values);
  } else {
    result = values;
  }
}
