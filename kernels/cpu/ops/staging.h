// What the matvecs share to convert a row of x to f32.

// Stores a pair of vectors of x in the order in which load_pair gives weights.
INLINE void store_pair(Floats* staged, const Floats pair[2]) {
  staged[0] = W == INT4 ? SHUFFLE(pair[0], pair[1], EVENS) : pair[0];
  staged[1] = W == INT4 ? SHUFFLE(pair[0], pair[1], ODDS) : pair[1];
}

// 1 / sqrt(squares / depth + eps). If the squares overflowed or underflowed, the row `x` is summed
// again, scaled by a power of two.
INLINE float inverse_rms(float squares, const void* x, long depth, float eps) {
  float mean = squares / depth + eps, factor = 1;
  if (mean == __builtin_inff() || mean < 0x1p-100f) {
    factor = mean > 1 ? 0x1p-80f : 0x1p80f;
    Floats total = {0}, part = {0};
    for (long k = 0; k < depth; k += LANES) {
      const Floats scaled = load_some(x, k, X, depth - k) * factor;
      part = multiply_add(scaled, scaled, part);
      carry(&total, &part);
    }
    mean = sum_lanes(total)[0] / depth + eps * factor * factor;
  }
  return factor / __builtin_sqrtf(mean);
}
