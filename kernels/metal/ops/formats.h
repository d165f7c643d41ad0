// Reads the elements of each format. ops/_tuned.py pastes this file before each kernel's source,
// after the prelude and a #define for each of the kernel's types and options.

enum : int { kF32, kF16, kBf16, kInt8, kInt4, kFp8 };
enum : int { kBlock = 32 };  // elements that share a scale

// How many partial sums are added with no compensation between calls of `carry`.
enum : int { kCarried = 16 };

// A step of Kahan summation: adds `part` to `total`, and returns the rounding error of that
// addition. The next partial sum starts from the error, so the total's error does not grow with the
// number of terms.
FR_INLINE f32 carry(thread f32& total, f32 part) {
  const f32 before = total;
  total += part;
  return fr_abs(total) < fr_from_bits(0x7f800000u) ? part - (total - before) : 0.0f;
}

constexpr int bits_of(int format) {
  return format == kF32 ? 32 : format == kInt4 ? 4 : format >= kInt8 ? 8 : 16;
}

// Code `e` of the 8 in a word. Bit extracts and conversions from integers are slow on Apple's GPUs.
// So one mask puts two codes, each plus 8, in the mantissas of two f16s in which a code's lowest
// bit is worth 1: of 1024 or of 64.
FR_INLINE f32 int4_code(u32 word, int e) {
  const u32 bytes = e % 4 < 2 ? word : word >> 8;
  const u32 pair =
      e % 2 ? (bytes & 0x00f000f0u) ^ 0x54805480u : (bytes & 0x000f000fu) ^ 0x64086408u;
  return f32(as_type<half2>(pair)[e / 4] - half(e % 2 ? 72 : 1032));
}

// Element `e` of packed words, as f32 and before scaling.
template <int Format>
FR_INLINE f32 element(thread const u32* words, int e) {
  constexpr int kBits = bits_of(Format), kPerWord = 32 / kBits;
  if (Format == kInt4) return int4_code(words[e / 8], e % 8);
  const u32 top = words[e / kPerWord] << (32 - kBits * (e % kPerWord + 1));
  if (Format == kF16) return fr_half_to_float(top >> 16);
  if (Format == kBf16) return fr_from_bits(top & 0xffff0000u);
  if (Format == kInt8) return f32(as_type<i32>(top) >> (32 - kBits));
  // The sign, exponent and mantissa move into an f16's fields, which also works for subnormals. An
  // f16's exponent bias is 15 where FP8's is 7, so that f16 is 2^8 times too small.
  if (Format == kFp8) return fr_half_to_float(u32(as_type<i32>(top) >> 17) & 0xbf80u) * 256.0f;
  return fr_from_bits(top);
}

// Loads `Count` elements from `index` on, up to 16 bytes at a time. `index` must be a multiple of
// `Count`.
template <int Format, int Count>
FR_INLINE FrVector<f32, Count> load_run(device const uchar* array, i32 index) {
  constexpr int kWords = Count * bits_of(Format) / 32, kPerLoad = kWords < 4 ? kWords : 4;
  typedef metal::vec<u32, kPerLoad> Load;
  device const Load* loads =
      reinterpret_cast<device const Load*>(array) + u32(index) / Count * u64(kWords / kPerLoad);
  u32 words[kWords];
  FR_UNROLL for (int n = 0; n < kWords / kPerLoad; ++n) {
    const Load loaded = loads[n];
    FR_UNROLL for (int j = 0; j < kPerLoad; ++j) words[n * kPerLoad + j] = loaded[j];
  }
  FrVector<f32, Count> run;
  FR_UNROLL for (int e = 0; e < Count; ++e) run.at[e] = element<Format>(words, e);
  return run;
}

// The scale of the element at `index`.
template <int Format>
FR_INLINE f32 load_scale(device const uchar* scales, i32 index) {
  const u32 block = u32(index) / kBlock;
  if (Format == kFp8) return fr_from_bits(u32(scales[block]) << 23);
  if (Format < kInt8) return 1.0f;
  return f32(reinterpret_cast<device const half*>(scales)[block]);
}
