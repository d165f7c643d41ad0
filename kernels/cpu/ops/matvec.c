// One row of activations times a weight matrix. Memory bandwidth limits its speed.
//
// A workgroup takes `share` consecutive rows of the weights, and prefetches them in address
// order (see `dot_rows`). x is cut into stretches of 4 KiB, and a band of rows is multiplied by one
// stretch before the next. A long x has taller bands, or it would run at half the memory's
// bandwidth.
//
// Options: the types X, W, NORM, BIAS, RESIDUAL and OUT; NORMED, BIASED, GATED, ADDS (a residual)
// and LIMITED (to `live_rows`); the function ACTIVATION; and MAX_DEPTH, the longest row.

#define AHEAD 1536    // the prefetch distance, in bytes of weights
#define STRETCH 1024  // floats of x, which is 4 KiB
#define UNTILED 8192  // the longest x that is fast to read whole for each ROWS rows
#define MAX_BLOCKS (MAX_DEPTH / BLOCK)

// A row of x, converted once for all of a workgroup's rows of weights.
typedef struct {
  Floats floats[MAX_DEPTH / LANES];
#ifdef HAS_DIGITS
  Digits digits[MAX_BLOCKS / SPAN];
  int has_digits;  // false if x is not finite, and `floats` must be used
#endif
} Staged;

// Writes x times the norm's weights to `staged`. Returns the sum of x's squares, if NORMED.
INLINE Floats stage(Floats* staged, const void* x, const void* norm, long depth) {
  Floats squares = {0}, part = {0};
  for (long k = 0; k < (depth + BLOCK - 1) / BLOCK * BLOCK; k += 2 * LANES) {
    Floats pair[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      const long at = k + i * LANES;
      pair[i] = load_some(x, at, X, depth - at);
      if (NORMED) {
        part = multiply_add(pair[i], pair[i], part);
        pair[i] *= load_some(norm, at, NORM, depth - at);
      }
    }
    store_pair(staged + k / LANES, pair);
    if (NORMED && (k + 2 * LANES) % (RUN * LANES) == 0) carry(&squares, &part);
  }
  return sum_lanes(squares + part);
}

INLINE void add_block(Rows* rows, const Floats* x, long k, long count) {
  UNROLL for (int r = 0; r < ROWS; ++r) {
    Floats parts[PARTS];
    load_block(parts, rows->weights[r], k, count);
    Floats dot = parts[0] * x[0];
    UNROLL for (int i = 1; i < PARTS; ++i) dot = multiply_add(parts[i], x[i], dot);
    if (QUANTIZED) dot = multiply_add(dot, splat(rows->scales[r][k / BLOCK]), rows->sums[r]);
    rows->sums[r] = QUANTIZED ? dot : rows->sums[r] + dot;
  }
  prefetch_more(rows, ROWS * BLOCK);
}

// Adds to each row's sums its products with x's elements from `k` to `end`.
INLINE void add_stretch(Rows* rows, const Staged* x, unsigned long k, unsigned long end) {
#ifdef HAS_DIGITS
  if (x->has_digits) return add_digits(rows, x->digits, k / BLOCK, end / BLOCK);
#endif
  for (; k + BLOCK <= end; k += BLOCK) add_block(rows, x->floats + k / LANES, k, BLOCK);
  if (!QUANTIZED && k < end) add_block(rows, x->floats + k / LANES, k, end - k);
}

// Lane i of the result is the dot product of x and row `first + i`, for `count` rows.
static Floats dot_rows(const Staged* x, const void* data, const void* scales, long first,
                       long count, long depth) {
  const long blocks = depth / BLOCK, next = first + LANES;
  float row_scales[QUANTIZED ? LANES * MAX_BLOCKS + LANES : 1];
  if (QUANTIZED) load_scales(row_scales, scales, first * blocks, count * blocks);
  const char* next_scales = (const char*)scales + next * blocks * SCALE_BYTES;
  Floats sums[LANES] = {0}, remainders[LANES];
  // A band of rows is not read in address order, so the prefetches start past all of it.
  const long band = depth > UNTILED ? LANES : ROWS;
  Rows rows = {.stream = weight_address(data, (first + band) * depth) + AHEAD};
  for (long top = 0; top < count; top += band) {
    for (long k = 0; k < depth; k += STRETCH) {
      const long end = least(k + STRETCH, depth);
      for (long base = top; base < least(top + band, count); base += ROWS) {
        UNROLL for (int r = 0; r < ROWS; ++r) {
          const long row = least(base + r, count - 1);
          rows.weights[r] = weight_address(data, (first + row) * depth);
          rows.scales[r] = row_scales + QUANTIZED * row * blocks;
          rows.sums[r] = k ? remainders[base + r] : splat(0);
          if (QUANTIZED) prefetch(next_scales);
          next_scales += (end - k) / BLOCK * SCALE_BYTES;
        }
        add_stretch(&rows, x, k, end);
        UNROLL for (int r = 0; r < ROWS; ++r) {
          if (end == depth) {
            sums[base + r] += rows.sums[r];
          } else {
            remainders[base + r] = rows.sums[r];
            carry(&sums[base + r], &remainders[base + r]);
          }
        }
      }
    }
  }
  return sum_each(sums);
}

void ENTRY(const void* x, const void* data, const void* scales, const void* up_data,
           const void* up_scales, const void* norm, const void* bias, const void* residual,
           void* out, int columns, int depth, float eps, int share, int live_rows,
           const FrGroup* group) {
  const long begin = (long)group->id[0] * share;
  if (LIMITED && live_rows != 1) return;
  // Prefetch the first weights, so that they arrive while x is staged.
  for (long line = 0; line < AHEAD; line += 64)
    prefetch(weight_address(data, begin * depth) + line);
  Staged staged;
  const float squares = stage(staged.floats, x, norm, depth)[0];
#ifdef HAS_DIGITS
  staged.has_digits = to_digits(staged.digits, staged.floats, depth / BLOCK);
#endif
  const float scale = NORMED ? inverse_rms(squares, x, depth, eps) : 1;
  for (long first = begin; first < least(begin + share, columns); first += LANES) {
    const long count = least(columns - first, LANES);
    const Floats dots = dot_rows(&staged, data, scales, first, count, depth);
    const Floats ups = GATED ? dot_rows(&staged, up_data, up_scales, first, count, depth) : dots;
    finish(dots * scale, ups * scale, bias, residual, out, 0, first, count);
  }
}
