// What a matvec does with its finished sums.

// The functions that the option ACTIVATION may name. Each keeps a NaN.
INLINE Floats identity(Floats x) { return x; }
INLINE Floats relu(Floats x) { return (Floats)((Words)x & ~(Words)(x < 0)); }

// x / (1 + exp(-y)), computed from e = exp(-|y|), which cannot overflow.
INLINE Floats times_sigmoid(Floats x, Floats y) {
  const Floats e = exp_of_negative(-magnitude(y));
  return x * (Floats)pick(y < 0, (Words)e, (Words)splat(1)) / (1 + e);
}

INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// (1 + tanh(u)) / 2 is the sigmoid of 2 u.
INLINE Floats gelu_tanh(Floats x) {
  return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
}

// The normal distribution's tail beyond |x| is exp(-x^2 / 2) t P(t), with t = 1 / (1 + |x| / 4).
// P is a least-squares fit, with a relative error of 2e-7 wherever the tail is a normal f32.
INLINE Floats gelu(Floats x) {
  const float fit[] = {-1.49109885e-01f, 2.89634526e-01f, -1.99695721e-01f, 1.98481068e-01f,
                       3.39256860e-02f,  1.03594191e-01f, 9.85236391e-02f,  9.97979566e-02f};
  const Floats t = 1 / (1 + 0.25f * magnitude(x));
  Floats series = splat(2.48484556e-02f);
  UNROLL for (int i = 0; i < LENGTH(fit); ++i) series = multiply_add(series, t, splat(fit[i]));
  const Floats tail = exp_of_negative(-0.5f * x * x) * t * series;
  return x * (Floats)pick(x < 0, (Words)tail, (Words)(1 - tail));
}

// Stores `count` results, at most LANES, from `column` on in the row of `out` at index `start`.
// `ups` is used only if GATED.
INLINE void finish(Floats dots, Floats ups, const void* bias, const void* residual, void* out,
                   long start, long column, long count) {
  Floats value = ACTIVATION(BIASED ? dots + load_some(bias, column, BIAS, count) : dots);
  if (GATED) value *= ups;
  if (ADDS) value += load_some(residual, start + column, RESIDUAL, count);
  store_some(out, start + column, OUT, value, count);
}
