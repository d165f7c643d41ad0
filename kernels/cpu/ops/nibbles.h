// The INT4 path of matvec.c on x86. It uses the integer dot products of bytes (AVX-512 VNNI's
// vpdpbusd, or AVX2's vpmaddubsw), which take about half the instructions that floats do.
//
// A 32-bit lane of packed weights holds eight nibbles. The eight elements of x that they multiply
// are converted to 23-bit signed fixed point, with a unit set by the largest of the eight. Each
// fixed-point number is then split into three signed bytes, its digits in base 256. A lane's dot
// product is one dot product of bytes for each digit, and is exact in 32 bits.
//
// The instructions take one operand unsigned, so 8 is added to each weight. That makes a lane's sum
// too large by 8 times the sum of its elements of x, which is subtracted afterwards.

#if W == INT4 && (LANES == 8 || (LANES == 16 && defined(__AVX512VNNI__)))
#define HAS_DIGITS 1
#define LANES_PER_BLOCK 4               // 32 weights, at eight to a lane
#define SPAN (LANES / LANES_PER_BLOCK)  // blocks in a vector of weights
#define BLOCK_OF_LANE (LANE_INDEX / LANES_PER_BLOCK)

// Flipping the sign bit of a two's complement nibble adds 8, which makes it unsigned.
#define LOW_NIBBLES 0x0f0f0f0f
#define LOW_NIBBLE_SIGNS 0x08080808
#define ALL_NIBBLE_SIGNS 0x88888888

// The fields of an f32.
#define MANTISSA_BITS 23
#define EXPONENT_MASK 0x7f800000
#define EXPONENT_BIAS 127

// If the largest of eight elements is below 2^(e + 1), their unit is 2^(e - FRACTION_BITS). Each is
// then at most 2^22 units in magnitude.
#define FRACTION_BITS 21
#define LEAST_POWER 0x1p-104f  // a floor for 2^e, so that the unit is a normal f32

// f32s near 1.5 * 2^23 are 1 apart. So adding ROUNDER to a number of magnitude up to 2^22 rounds it
// to an integer n, and the bits of the sum are ROUNDER_BITS + n.
#define ROUNDER 0x1.8p23f
#define ROUNDER_BITS 0x4b400000

// 128 in each of three bytes. The bytes of n + DIGIT_BIAS are n's signed digits plus 128, and an
// xor with DIGIT_BIAS then takes the 128 off each byte, with no borrow between bytes.
#define DIGIT_BIAS 0x808080

// The elements of x that multiply one vector of weights.
typedef struct {
  // The lowest digit is first. Half 0 has the even elements, which multiply the low nibbles, and
  // half 1 has the odd elements.
  Words digits[3][2];
  Words excess;  // what adding 8 to each weight adds to each lane's sum
  Floats units;  // the value of 1 in each lane's sum
} Digits;

// Lane i of the result is v[from[i]].
INLINE Floats permute(Floats v, Ints from) {
  __asm__("vpermps %1, %2, %0" : "=v"(v) : "v"(v), "v"(from));
  return v;
}

// AVX-512 and AVX2 each have their own version of four functions:
//
//   dot_nibbles      each lane of sums[r] = the dot product of x and packed[r]'s weights plus 8
//   store_low_bytes  stores the lowest byte of each lane
//   load_short_span  loads `count` blocks, fewer than SPAN, and reads no memory past them
//   spread_scales    gives each lane the scale of its block
#if LANES == 16
INLINE void dot_nibbles(Words* sums, const Words* packed, int rows, const Digits* x) {
  UNROLL for (int digit = 2; digit >= 0; --digit) {  // Horner's rule
    UNROLL for (int r = 0; r < rows; ++r) sums[r] = digit == 2 ? (Words){0} : sums[r] << 8;
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int r = 0; r < rows; ++r) {
        const Words nibbles = (packed[r] >> 4 * half & LOW_NIBBLES) ^ LOW_NIBBLE_SIGNS;
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sums[r]) : "v"(nibbles), "v"(x->digits[digit][half]));
      }
    }
  }
}

INLINE void store_low_bytes(Bytes* out, Words v) {
  __asm__("vpmovdb %1, %0" : "=m"(*out) : "v"(v));
}

INLINE Words load_short_span(const char* weights, long count) {
  const unsigned short mask = (1 << LANES_PER_BLOCK * count) - 1;
  Words packed;
  __asm__("vmovdqu32 %1, %0%{%2%}%{z%}" : "=v"(packed) : "m"(AT(Words, weights)), "Yk"(mask));
  return packed;
}

INLINE Floats spread_scales(const float* scales) {
  Floats repeated;  // `Bytes` only gives the operand its size, which is that of four scales
  __asm__("vbroadcastf32x4 %1, %0" : "=v"(repeated) : "m"(AT(Bytes, scales)));
  return permute(repeated, BLOCK_OF_LANE);
}
#else
#define BYTES_0_4_8_12 0x0c080400  // a selector for vpshufb
#define UPPER_FOUR_LANES 0xf0      // a selector for vblendps

INLINE void dot_nibbles(Words* sums, const Words* packed, int rows, const Digits* x) {
  typedef short Shorts __attribute__((vector_size(32)));
  typedef char Chars __attribute__((vector_size(32)));
  UNROLL for (int r = 0; r < rows; ++r) {
    const Words biased = packed[r] ^ ALL_NIBBLE_SIGNS;
    const Chars low = (Chars)(biased & LOW_NIBBLES), high = (Chars)(biased >> 4 & LOW_NIBBLES);
    Words dots[3];
    UNROLL for (int digit = 0; digit < 3; ++digit) {
      // Four products of a nibble and a digit fit in 16 bits, so they are added before widening.
      const Shorts fours = __builtin_ia32_pmaddubsw256(low, (Chars)x->digits[digit][0]) +
                           __builtin_ia32_pmaddubsw256(high, (Chars)x->digits[digit][1]);
      // The widening also multiplies by the digit's place value. The top digit's, 65,536, does not
      // fit in a short, so that digit gets 256 here and a shift below.
      dots[digit] = (Words)__builtin_ia32_pmaddwd256(fours, (Shorts){0} + (short)(digit ? 256 : 1));
    }
    sums[r] = dots[0] + dots[1] + (dots[2] << 8);
  }
}

// vpshufb works within each 128-bit half, so it gathers the bytes in lanes 0 and 4.
INLINE void store_low_bytes(Bytes* out, Words v) {
  __asm__("vpshufb %2, %1, %0" : "=x"(v) : "x"(v), "x"((Words){0} + BYTES_0_4_8_12));
  const Floats joined = permute((Floats)v, (Ints){0, 4});
  AT(Bytes, out) = AT(Bytes, &joined);
}

INLINE Words load_short_span(const char* weights, long count) {
  return (Words)__builtin_ia32_maskloadd256((const Ints*)weights, BLOCK_OF_LANE < (int)count);
}

INLINE Floats spread_scales(const float* scales) {
  return __builtin_ia32_blendps256(splat(scales[0]), splat(scales[1]), UPPER_FOUR_LANES);
}
#endif

// Four neighbouring lanes of `evens` and `odds` hold eight consecutive elements of x. Returns in
// all four lanes the bits of 2^e, where e is the largest exponent among the eight.
INLINE Words largest_powers(Floats evens, Floats odds) {
  Floats largest =
      larger((Floats)((Words)evens & EXPONENT_MASK), (Floats)((Words)odds & EXPONENT_MASK));
  UNROLL for (int distance = 1; distance <= 2; ++distance) {  // a butterfly reduction
    Floats other;
    __asm__("vpermilps %2, %1, %0" : "=v"(other) : "v"(largest), "v"(LANE_INDEX ^ distance));
    largest = larger(largest, other);
  }
  return (Words)larger(largest, splat(LEAST_POWER));
}

// Converts `blocks` blocks of x, given as pairs of vectors: even elements, then odd elements. One
// pair fills a quarter of a Digits. Returns false if x has NaN or infinity, which digits cannot
// represent.
INLINE int to_digits(Digits* out, const Floats* x, long blocks) {
  // A unit, the fixed-point scale of eight elements, is computed in four adjacent lanes.
  // Digits::units needs one copy of each, so every fourth lane is kept.
  const Ints every_fourth = LANE_INDEX * 4 % LANES;
  Floats largest = {0};
  for (long first = 0; first < blocks; first += SPAN, ++out) {
    Words units = {0};
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
      Floats pair[2] = {0};
      if (first + quarter * SPAN / 4 < blocks) {
        pair[0] = *x++;
        pair[1] = *x++;
      }
      // Powers of two are divided by subtracting their exponent fields.
      const Words power = largest_powers(pair[0], pair[1]);
      const Words unit = power - (FRACTION_BITS << MANTISSA_BITS);
      largest = larger(largest, (Floats)power);
      units = pick(LANE_INDEX / SPAN == quarter, (Words)permute((Floats)unit, every_fourth), units);
      UNROLL for (int half = 0; half < 2; ++half) {
        const Floats inverse_unit = (Floats)((2 * EXPONENT_BIAS << MANTISSA_BITS) - unit);
        const Floats rounded = multiply_add(pair[half], inverse_unit, splat(ROUNDER));
        const Words digits = ((Words)rounded - ROUNDER_BITS + DIGIT_BIAS) ^ DIGIT_BIAS;
        UNROLL for (int digit = 0; digit < 3; ++digit) {
          store_low_bytes((Bytes*)&out->digits[digit][half] + quarter, digits >> 8 * digit);
        }
      }
    }
    out->units = (Floats)units;
    dot_nibbles(&out->excess, &(Words){0}, 1, out);  // with weights of 0, only the excess is left
  }
  return largest_lane(largest)[0] < __builtin_inff();
}

// Adds to each row's sums its products over `count` blocks, at most SPAN, from `block` on.
INLINE void add_span(Rows* rows, const Digits* x, long block, long count) {
  Words packed[ROWS], dots[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) {
    const char* w = rows->weights[r] + block * (BLOCK / 2);
    packed[r] = count == SPAN ? AT(Words, w) : load_short_span(w, count);
  }
  dot_nibbles(dots, packed, ROWS, x);
  UNROLL for (int r = 0; r < ROWS; ++r) {
    Floats scale = spread_scales(rows->scales[r] + block);
    // The scales past the row's end are not this row's, and could be NaN.
    if (count != SPAN) scale = (Floats)((Words)scale & (Words)(BLOCK_OF_LANE < (int)count));
    const Floats dot = __builtin_convertvector((Ints)(dots[r] - x->excess), Floats);
    rows->sums[r] = multiply_add(dot * x->units, scale, rows->sums[r]);
  }
}

// Adds to each row's sums its products over the blocks from `block` to `end`.
INLINE void add_digits(Rows* rows, const Digits* x, long block, long end) {
  for (x += block / SPAN; block + SPAN <= end; block += SPAN) {
    add_span(rows, x++, block, SPAN);
    prefetch_more(rows, ROWS * SPAN * BLOCK);
  }
  if (block < end) add_span(rows, x, block, end - block);
  for (; block < end; ++block) prefetch_more(rows, ROWS * BLOCK);
}
#endif
