// INT4 rows through x86's products of bytes, in about half the instructions that floats take.
//
// x becomes 23-bit fixed point, relative to the largest of the eight elements that one lane sums,
// and each number is written as three signed base-256 digits. A lane's sum is then exact.

#if W == INT4 && (LANES == 8 || (LANES == 16 && defined(__AVX512VNNI__)))
#define HAS_DIGITS 1
#define SPAN (LANES / 4)  // blocks in a vector of weights
#define LANE ((Ints){EVENS} / 2)
#define OWNERS (LANE / 4)  // each lane's block

// The elements of x that meet one vector of weights.
typedef struct {
  Words digits[3][2];  // lowest first, for the low and the high nibbles
  Words excess;        // what comes of adding 8 to each weight, as the instruction needs
  Floats units;        // what 1 is worth in each lane's sum
} Digits;

INLINE Floats permute(Floats v, Ints from) {
  __asm__("vpermps %1, %2, %0" : "=v"(v) : "v"(v), "v"(from));
  return v;
}

#if LANES == 16
INLINE void dot_nibbles(Words* sums, const Words* packed, int rows, const Digits* x) {
  UNROLL for (int digit = 2; digit >= 0; --digit) {
    UNROLL for (int r = 0; r < rows; ++r) sums[r] = digit == 2 ? (Words){0} : sums[r] << 8;
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int r = 0; r < rows; ++r) {
        const Words nibbles = (packed[r] >> 4 * half & 0x0f0f0f0f) ^ 0x08080808;
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sums[r]) : "v"(nibbles), "v"(x->digits[digit][half]));
      }
    }
  }
}

INLINE void store_low_bytes(Bytes* out, Words v) {
  __asm__("vpmovdb %1, %0" : "=m"(*out) : "v"(v));
}

INLINE Words load_short_span(const char* weights, long count) {
  const unsigned short lanes = (1 << 4 * count) - 1;
  Words packed;
  __asm__("vmovdqu32 %1, %0%{%2%}%{z%}" : "=v"(packed) : "m"(AT(Words, weights)), "Yk"(lanes));
  return packed;
}

INLINE Floats spread_scales(const float* scales) {
  Floats spread;
  __asm__("vbroadcastf32x4 %1, %0" : "=v"(spread) : "m"(AT(Bytes, scales)));
  return permute(spread, OWNERS);
}
#else
// Four products of a nibble and a digit fit 16 bits, so they are added before they are widened.
INLINE void dot_nibbles(Words* sums, const Words* packed, int rows, const Digits* x) {
  typedef short Shorts __attribute__((vector_size(32)));
  typedef char Chars __attribute__((vector_size(32)));
  UNROLL for (int r = 0; r < rows; ++r) {
    const Words biased = packed[r] ^ 0x88888888;
    const Chars low = (Chars)(biased & 0x0f0f0f0f), high = (Chars)(biased >> 4 & 0x0f0f0f0f);
    Words dots[3];
    UNROLL for (int digit = 0; digit < 3; ++digit) {
      const Shorts fours = __builtin_ia32_pmaddubsw256(low, (Chars)x->digits[digit][0]) +
                           __builtin_ia32_pmaddubsw256(high, (Chars)x->digits[digit][1]);
      dots[digit] = (Words)__builtin_ia32_pmaddwd256(fours, (Shorts){0} + (short)(digit ? 256 : 1));
    }
    sums[r] = dots[0] + dots[1] + (dots[2] << 8);
  }
}

INLINE void store_low_bytes(Bytes* out, Words v) {
  __asm__("vpshufb %2, %1, %0" : "=x"(v) : "x"(v), "x"((Words){0} + 0x0c080400));
  const Floats joined = permute((Floats)v, (Ints){0, 4});
  AT(Bytes, out) = AT(Bytes, &joined);
}

INLINE Words load_short_span(const char* weights, long count) {
  return (Words)__builtin_ia32_maskloadd256((const Ints*)weights, OWNERS < (int)count);
}

INLINE Floats spread_scales(const float* scales) {
  return __builtin_ia32_blendps256(splat(scales[0]), splat(scales[1]), 0xf0);
}
#endif

// The largest exponent in each run of four lanes of either vector, in all four.
INLINE Words largest_exponents(Floats evens, Floats odds) {
  Floats top = larger((Floats)((Words)evens & 0x7f800000), (Floats)((Words)odds & 0x7f800000));
  UNROLL for (int i = 1; i <= 2; ++i) {
    Floats other;
    __asm__("vpermilps %2, %1, %0" : "=v"(other) : "v"(top), "v"(LANE ^ i));
    top = larger(top, other);
  }
  return (Words)larger(top, splat(0x1p-104f));  // so that a unit is a normal number
}

// Takes x in load_block's order. False if some of it is not finite.
INLINE int to_digits(Digits* out, const Floats* x, long blocks) {
  const Ints firsts = LANE * 4 % LANES;
  Floats top = {0};
  for (long first = 0; first < blocks; first += SPAN, ++out) {
    Words units = {0};
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
      Floats pair[2] = {0};
      if (first + quarter * SPAN / 4 < blocks) pair[0] = *x++, pair[1] = *x++;
      const Words exponents = largest_exponents(pair[0], pair[1]), unit = exponents - (21 << 23);
      top = larger(top, (Floats)exponents);
      units = pick(LANE / SPAN == quarter, (Words)permute((Floats)unit, firsts), units);
      UNROLL for (int half = 0; half < 2; ++half) {
        // Adding 1.5 * 2^23 rounds to an integer, which is then in the low bits.
        const Floats rounded =
            multiply_add(pair[half], (Floats)((254 << 23) - unit), splat(0x1.8p23f));
        const Words digits = ((Words)rounded - 0x4b400000 + 0x808080) ^ 0x808080;
        UNROLL for (int digit = 0; digit < 3; ++digit) {
          store_low_bytes((Bytes*)&out->digits[digit][half] + quarter, digits >> 8 * digit);
        }
      }
    }
    out->units = (Floats)units;
    dot_nibbles(&out->excess, &(Words){0}, 1, out);
  }
  return largest_lane(top)[0] < __builtin_inff();
}

// Adds `count` blocks from `block` on, at most SPAN.
INLINE void add_span(Rows* rows, const Digits* x, long block, long count) {
  Words packed[ROWS], dots[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) {
    const char* w = rows->weights[r] + block * (BLOCK / 2);
    packed[r] = count == SPAN ? AT(Words, w) : load_short_span(w, count);
  }
  dot_nibbles(dots, packed, ROWS, x);
  UNROLL for (int r = 0; r < ROWS; ++r) {
    Floats scale = spread_scales(rows->scales[r] + block);
    if (count != SPAN) scale = (Floats)((Words)scale & (Words)(OWNERS < (int)count));
    const Floats dot = __builtin_convertvector((Ints)(dots[r] - x->excess), Floats);
    rows->sums[r] = multiply_add(dot * x->units, scale, rows->sums[r]);
  }
}

// Adds the products with x's blocks from `block` to `end`.
INLINE void add_digits(Rows* rows, const Digits* x, long block, long end) {
  for (x += block / SPAN; block + SPAN <= end; block += SPAN) {
    add_span(rows, x++, block, SPAN);
    prefetch_more(rows, ROWS * SPAN * BLOCK);
  }
  if (block < end) add_span(rows, x, block, end - block);
  for (; block < end; ++block) prefetch_more(rows, ROWS * BLOCK);
}
#endif
