// What a product does with its finished sums.

constexpr int kMatrices = 1 + GATED;

// The functions that the option ACTIVATION may name.
FR_INLINE f32 identity(f32 x) { return x; }
FR_INLINE f32 relu(f32 x) { return x < 0 ? 0 : x; }
FR_INLINE f32 silu(f32 x) { return __fdividef(x, 1 + expf(-x)); }
FR_INLINE f32 gelu(f32 x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
FR_INLINE f32 gelu_tanh(f32 x) {
  return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
}

// An element of the result before the residual, from its sum with each matrix.
FR_INLINE f32 activated(const f32 (&sums)[2], f32 bias) {
  const f32 value = ACTIVATION(BIASED ? sums[0] + bias : sums[0]);
  return GATED ? value * sums[1] : value;
}

FR_INLINE f32 finished(const f32 (&sums)[2], f32 bias, f32 residual) {
  return ADDS ? activated(sums, bias) + residual : activated(sums, bias);
}
