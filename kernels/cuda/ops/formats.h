// Reads and writes the elements of each format. ops/_tuned.py pastes this file before each kernel's
// source, after a #define for each of the kernel's types and options.

constexpr int kBlock = 32;  // elements that share a scale
constexpr bool kScaled = W >= INT8;

// As mma.sync has it, four lanes share a row of each operand.
FR_INLINE int lane_row() { return threadIdx.x % 32 / 4; }
FR_INLINE int lane_quarter() { return threadIdx.x % 4; }

// A step of Kahan summation: adds `part` to `total`, and leaves in `part` the rounding error of
// that addition. The next partial sum starts from the error, so the total's error does not grow
// with the number of terms.
FR_INLINE void carry(f32& total, f32& part) {
  const f32 moved = total + part;
  part = isfinite(moved) ? part - (moved - total) : 0;
  total = moved;
}

__device__ constexpr int bits_of(int format) {
  return format == F32 ? 32 : format == INT4 ? 4 : format >= INT8 ? 8 : 16;
}

template <int Format>
FR_INLINE const u8* address_of(const void* array, i64 index) {
  return static_cast<const u8*>(array) + (index * bits_of(Format) >> 3);
}

// Element `e` of packed words, as f32 and before scaling.
//
// The instruction that converts integers to floats runs at an eighth of the speed of arithmetic. So
// INT8 and INT4 are instead made unsigned and placed in the mantissa of a power of two, at the bit
// that is worth 1. Subtracting the float that encodes 0 in the same way leaves the value.
template <int Format>
FR_INLINE f32 element(const u32* words, int e) {
  constexpr int kPerWord = 32 / bits_of(Format);
  const u32 word = words[e / kPerWord];
  const int at = e % kPerWord;
  if (Format == F16) return fr_half_to_float(word >> 16 * at);
  if (Format == BF16) return fr_from_bits(at ? word & 0xffff0000 : word << 16);
  // The fields move into an f32's, whose exponent bias is 120 more than FP8's.
  if (Format == FP8) return fr_from_bits(i32(word << (24 - 8 * at)) >> 4 & 0x87f00000) * 0x1p120f;
  if (Format == INT8) {
    return fr_from_bits(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 + at)) - (0x1p23f + 128);
  }
  if (Format == INT4) {
    const int shift = at % 4 * 4;
    const u32 zero = (150 - shift) << 23 | 8 << shift;
    const u32 bits = fr_mask_and_flip(word >> at / 4 * 16, 15 << shift, zero);
    return fr_from_bits(bits) - fr_from_bits(zero);
  }
  return fr_from_bits(word);
}

// A scale is loaded and decoded in separate steps, so that other work can run while the load is in
// flight.
FR_INLINE u32 load_scale(const void* scales, i64 block) {
  return W == FP8 ? static_cast<const u8*>(scales)[block] : static_cast<const u16*>(scales)[block];
}

FR_INLINE f32 decode_scale(u32 bits) {
  return W == FP8 ? fr_from_bits(max(bits << 23, 1u << 22)) : fr_half_to_float(bits);
}

template <int Format>
FR_INLINE f32 load(const void* array, i64 index) {
  const u32 word =
      Format == F32 ? static_cast<const u32*>(array)[index] : static_cast<const u16*>(array)[index];
  return element<Format>(&word, 0);
}

template <int Format>
FR_INLINE float4 load_quad(const void* array, i64 quad) {
  if (Format == F32) return static_cast<const float4*>(array)[quad];
  const uint2 pairs = static_cast<const uint2*>(array)[quad];
  const u32 words[] = {pairs.x, pairs.y};
  return {element<Format>(words, 0), element<Format>(words, 1), element<Format>(words, 2),
          element<Format>(words, 3)};
}

template <int Format>
FR_INLINE void store(void* array, i64 index, f32 value) {
  if (Format == F32) static_cast<f32*>(array)[index] = value;
  if (Format == F16) static_cast<u16*>(array)[index] = fr_float_to_half(value);
  if (Format == BF16) static_cast<u16*>(array)[index] = fr_float_to_bfloat(value);
}
