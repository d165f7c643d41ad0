// INT4 rows through AVX-512's byte dot product, in half the instructions that floats take.
//
// x becomes 23-bit fixed point, relative to its largest element, and each number is written as
// three signed base-256 digits. The sums are then exact until a block's scale is applied.

#if W == INT4 && LANES == 16 && defined(__AVX512VNNI__)
#define HAS_DIGITS 1
#define SPAN 4  // blocks in a vector of weights

// The elements of x that meet one vector of weights.
typedef struct {
  Words digits[3][2];  // lowest first, for the low and the high nibbles
  Words excess;        // what comes of adding 8 to each weight, as the instruction needs
} Digits;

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

// Takes x in load_block's order. Gives the value of a unit, or 0 if x is not finite or is tiny.
INLINE float to_digits(Digits* out, const Floats* x, long blocks) {
  Words top = {0};
  for (long i = 0; i < 2 * blocks; ++i) {
    const Words exponent = (Words)x[i] >> 23 & 0xff;
    top = pick(exponent > top, exponent, top);
  }
  const Floats largest = largest_lane(__builtin_convertvector((Ints)top, Floats));
  if (largest[0] == 0xff || largest[0] < 64) return 0;
  const Words exponent = (Words) __builtin_convertvector(largest, Ints) - 21;
  const Floats unit = (Floats)(exponent << 23), inverse = (Floats)((254 - exponent) << 23);

  for (long first = 0; first < blocks; first += SPAN, ++out) {
    UNROLL for (int i = 0; i < 2 * SPAN; ++i) {
      // Adding 1.5 * 2^23 rounds to an integer, which is then in the low bits.
      const Floats value = first + i / 2 < blocks ? x[2 * first + i] : splat(0);
      const Words fixed = (Words)multiply_add(value, inverse, splat(0x1.8p23f)) - 0x4b400000;
      const Words digits = (fixed + 0x808080) ^ 0x808080;
      UNROLL for (int digit = 0; digit < 3; ++digit) {
        Bytes* const part = (Bytes*)&out->digits[digit][i % 2] + i / 2;
        __asm__("vpmovdb %1, %0" : "=m"(*part) : "v"(digits >> 8 * digit));
      }
    }
    dot_nibbles(&out->excess, &(Words){0}, 1, out);
  }
  return unit[0];
}

// Adds `count` blocks from `block` on, at most SPAN.
INLINE void add_span(Rows* rows, const Digits* x, long block, long count) {
  const Ints owner = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};  // each lane's block
  const unsigned short lanes = (1 << 4 * count) - 1;
  Words packed[ROWS], dots[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) {
    const char* w = rows->weights[r] + block * (BLOCK / 2);
    if (count == SPAN) {
      packed[r] = AT(Words, w);
    } else {
      __asm__("vmovdqu32 %1, %0%{%2%}%{z%}" : "=v"(packed[r]) : "m"(AT(Words, w)), "Yk"(lanes));
    }
  }
  dot_nibbles(dots, packed, ROWS, x);
  UNROLL for (int r = 0; r < ROWS; ++r) {
    Floats scale;
    __asm__("vmovups %1, %x0\nvpermps %0, %2, %0"
            : "=&v"(scale)
            : "m"(AT(Bytes, rows->scales[r] + block)), "v"(owner));
    if (count != SPAN) scale = (Floats)((Words)scale & (Words)(owner < (int)count));
    const Floats dot = __builtin_convertvector((Ints)(dots[r] - x->excess), Floats);
    rows->sums[r] = multiply_add(dot, scale, rows->sums[r]);
  }
}

// Adds the products with x's blocks from `block` to `end`, in units.
INLINE void add_digits(Rows* rows, const Digits* x, long block, long end) {
  for (x += block / SPAN; block + SPAN <= end; block += SPAN) {
    add_span(rows, x++, block, SPAN);
    prefetch_more(rows, ROWS * SPAN * BLOCK);
  }
  if (block < end) add_span(rows, x, block, end - block);
  for (; block < end; ++block) prefetch_more(rows, ROWS * BLOCK);
}
#endif
