// One row of activations times a weight matrix, at the speed of memory.
//
// A group takes `share` consecutive rows of the weights, and prefetches them as one stream. Going
// over more than a page of x for each row would halve the bandwidth, so LANES rows take turns with
// each STRETCH of it. Options: the types X, W, NORM, RESIDUAL and OUT; NORMED, GATED (with
// SiLU) and ADDS; and MAX_DEPTH.

#define RUN 4         // blocks that are summed independently
#define STRETCH 1024  // floats in a page
#define MAX_BLOCKS (MAX_DEPTH / BLOCK)

// A row of x, prepared once for all of a group's rows of weights.
typedef struct {
  Floats floats[MAX_DEPTH / LANES];
#ifdef HAS_DIGITS
  Digits digits[MAX_BLOCKS / SPAN];
  float unit;  // 0 if `digits` cannot hold x
#endif
} Staged;

// Writes x times the norm's weights in load_block's order, and gives the sum of x's squares.
INLINE Floats stage(Floats* staged, const void* x, long first, const void* norm, long depth) {
  Floats squares = {0};
  for (long k = 0; k < (depth + BLOCK - 1) / BLOCK * BLOCK; k += 2 * LANES) {
    Floats pair[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      const long at = k + i * LANES;
      pair[i] = load_some(x, first + at, X, depth - at);
      if (NORMED) {
        squares = multiply_add(pair[i], pair[i], squares);
        pair[i] *= load_some(norm, at, NORM, depth - at);
      }
    }
    *staged++ = W == INT4 ? SHUFFLE(pair[0], pair[1], EVENS) : pair[0];
    *staged++ = W == INT4 ? SHUFFLE(pair[0], pair[1], ODDS) : pair[1];
  }
  return sum_lanes(squares);
}

INLINE Floats add_block(Floats sum, const Floats* x, const void* data, long index, long count,
                        const float* scale) {
  Floats parts[PARTS];
  load_block(parts, data, index, count);
  Floats dot = QUANTIZED ? parts[0] * x[0] : multiply_add(parts[0], x[0], sum);
  UNROLL for (int i = 1; i < PARTS; ++i) dot = multiply_add(parts[i], x[i], dot);
  return QUANTIZED ? multiply_add(dot, splat(*scale), sum) : dot;
}

// The lanes of the result add up to one row's product with x. It prefetches at `w + ahead`.
INLINE Floats dot_floats(const Floats* x, const char* w, const float* scale, long depth,
                         long ahead) {
  Floats chains[RUN] = {0};
  for (long run = 0; run < depth / (RUN * BLOCK);
       ++run, x += RUN * PARTS, scale += RUN * QUANTIZED) {
    const char* next = weight_address(w, RUN * BLOCK);
    UNROLL for (long line = 0; line < next - w; line += 64) prefetch(w + ahead + line);
    UNROLL for (int i = 0; i < RUN; ++i) {
      chains[i] = add_block(chains[i], x + i * PARTS, w, i * BLOCK, BLOCK, scale + i * QUANTIZED);
    }
    w = next;
  }
  UNROLL for (int i = 0; i < RUN; ++i) {
    const long left = depth % (RUN * BLOCK) - i * BLOCK;
    if (left > 0) {
      prefetch(weight_address(w, i * BLOCK) + ahead);
      chains[i] = add_block(chains[i], x + i * PARTS, w, i * BLOCK, QUANTIZED ? BLOCK : left,
                            scale + i * QUANTIZED);
    }
    if (i) chains[0] += chains[i];
  }
  return chains[0];
}

INLINE Floats dot_stretch(const Staged* x, long k, const char* w, const float* scale, long length,
                          long ahead) {
#ifdef HAS_DIGITS
  const Digits* digits = x->digits + k / (SPAN * BLOCK);
  if (x->unit) return dot_digits(digits, w, scale, length / BLOCK, ahead) * x->unit;
#endif
  return dot_floats(x->floats + k / LANES, w, scale, length, ahead);
}

// Lane i is the product with row `first + i`, for `count` rows.
static Floats dot_rows(const Staged* x, const void* data, const void* scales, long first,
                       long count, long depth) {
  const long blocks = depth / BLOCK;
  float row_scales[QUANTIZED ? LANES * MAX_BLOCKS + LANES : 1];
  if (QUANTIZED) load_scales(row_scales, scales, first * blocks, count * blocks);
  const char* next_scales = (const char*)scales + (first + LANES) * blocks * SCALE_BYTES;
  Floats sums[LANES] = {0};
  // Rows that take turns are read out of order, so the stream runs past all of them.
  const char* stream =
      weight_address(data, (first + (depth > STRETCH ? LANES : 0)) * depth) + AHEAD;
  for (long k = 0; k < depth; k += STRETCH) {
    const long length = least(depth - k, STRETCH);
    for (long r = 0; r < count; ++r) {
      const char* w = weight_address(data, (first + r) * depth + k);
      const float* scale = row_scales + QUANTIZED * (r * blocks + k / BLOCK);
      sums[r] += dot_stretch(x, k, w, scale, length, stream - w);
      stream = weight_address(stream, length);
      if (QUANTIZED) prefetch(next_scales += length / BLOCK * SCALE_BYTES);
    }
  }
  return sum_each(sums);
}

INLINE Floats silu(Floats x) {
  const Floats e = exp_of_negative((Floats)((Words)x | 0x80000000));
  return x * (Floats)pick(x < 0, (Words)e, (Words)splat(1)) / (1 + e);
}

void ENTRY(const void* x, const void* data, const void* scales, const void* up_data,
           const void* up_scales, const void* norm, const void* residual, void* out, int columns,
           int depth, float eps, int share, const FrGroup* group) {
  const long row = group->id[1], begin = (long)group->id[0] * share;
  // The first weights are on their way while x is prepared.
  for (long line = 0; line < AHEAD; line += 64) {
    prefetch(weight_address(data, begin * depth) + line);
  }
  Staged staged;
  const float squares = stage(staged.floats, x, row * depth, norm, depth)[0];
#ifdef HAS_DIGITS
  staged.unit = to_digits(staged.digits, staged.floats, depth / BLOCK);
#endif
  const float scale = NORMED ? 1 / __builtin_sqrtf(squares / depth + eps) : 1;
  for (long first = begin; first < least(begin + share, columns); first += LANES) {
    const long count = least(columns - first, LANES), at = row * columns + first;
    Floats value = dot_rows(&staged, data, scales, first, count, depth) * scale;
    if (GATED) {
      value = silu(value) * (dot_rows(&staged, up_data, up_scales, first, count, depth) * scale);
    }
    if (ADDS) value += load_some(residual, at, RESIDUAL, count);
    store_some(out, at, OUT, value, count);
  }
}
