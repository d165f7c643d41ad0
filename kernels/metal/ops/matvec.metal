// One row of x times the weights. A SIMD group reads EACH rows of the weights side by side, so a
// lane loads its part of x once for all those rows. There is no threadgroup memory and no barrier.

enum : int { kRun = W_FORMAT >= kInt8 ? 16 : 8 };  // elements that a lane takes at a time
typedef FrVector<f32, kRun> Run;

FR_INLINE f32 accumulate(f32 total, Run xs, device const uchar* data, device const uchar* scales,
                         i32 index) {
  const Run codes = load_run<W_FORMAT, kRun>(data, index);
  f32 dot = 0.0f;
  FR_UNROLL for (int e = 0; e < kRun; ++e) dot = fr_fma(codes.at[e], xs.at[e], dot);
  return fr_fma(dot, load_scale<W_FORMAT>(scales, index), total);
}

// 1 / sqrt(squares / depth + eps). If the squares overflowed or underflowed, the row of x at
// `start` is summed again, scaled by a power of two.
FR_INLINE f32 inverse_rms(f32 squares, device const uchar* x, i32 start, i32 depth, f32 eps) {
  f32 mean = squares / f32(depth) + eps, factor = 1.0f;
  if (mean == fr_from_bits(0x7f800000u) || mean < 0x1p-100f) {
    factor = mean > 1.0f ? 0x1p-80f : 0x1p80f;
    f32 total = 0.0f, part = 0.0f;
    for (i32 k = 0; k < depth; k += kRun) {
      const Run xs = load_run<X_FORMAT, kRun>(x, start + k);
      for (int e = 0; e < kRun; ++e) part = fr_fma(xs.at[e] * factor, xs.at[e] * factor, part);
      part = carry(total, part);
    }
    mean = total / f32(depth) + eps * factor * factor;
  }
  return metal::rsqrt(mean) * factor;
}

FR_INLINE f32 identity(f32 x) { return x; }
FR_INLINE f32 relu(f32 x) { return x < 0.0f ? 0.0f : x; }
FR_INLINE f32 silu(f32 x) { return x / (1.0f + fr_exp(-x)); }
FR_INLINE f32 gelu(f32 x) { return 0.5f * x * (1.0f + fr_erf(x * 0.70710678f)); }
FR_INLINE f32 gelu_tanh(f32 x) {
  return 0.5f * x * (1.0f + fr_tanh(0.79788456f * (x + 0.044715f * x * x * x)));
}

kernel void ENTRY(device const uchar* x [[buffer(0)]],
                  device const uchar* data [[buffer(1)]],
                  device const uchar* scales [[buffer(2)]],
                  device const uchar* up_data [[buffer(3)]],
                  device const uchar* up_scales [[buffer(4)]],
                  device const uchar* norm [[buffer(5)]],
                  device const BIAS_TYPE* bias [[buffer(6)]],
                  device const RESIDUAL_TYPE* residual [[buffer(7)]],
                  device OUT_TYPE* out [[buffer(8)]],
                  constant i32& columns [[buffer(9)]],
                  constant i32& depth [[buffer(10)]],
                  constant f32& eps [[buffer(11)]],
                  constant i32& live_rows [[buffer(12)]],
                  uint2 group [[threadgroup_position_in_grid]],
                  uint simd_group [[simdgroup_index_in_threadgroup]],
                  uint lane [[thread_index_in_simdgroup]]) {
  const i32 row = i32(group.y), first = i32(group.x * SIMD_GROUPS + simd_group) * EACH;
  if (first >= columns) return;
  if (LIMITED && row >= live_rows) return;

  f32 gates[EACH] = {}, ups[EACH] = {}, squares = 0.0f;
  f32 gate_totals[EACH] = {}, up_totals[EACH] = {}, squares_total = 0.0f;
  for (i32 k = i32(lane) * kRun, step = 1; k < depth; k += 32 * kRun, ++step) {
    Run xs = load_run<X_FORMAT, kRun>(x, row * depth + k);
    if (NORMED) {
      const Run weights = load_run<NORM_FORMAT, kRun>(norm, k);
      f32 added = 0.0f;
      FR_UNROLL for (int e = 0; e < kRun; ++e) {
        added = fr_fma(xs.at[e], xs.at[e], added);
        xs.at[e] *= weights.at[e];
      }
      squares += added;
    }
    FR_UNROLL for (int r = 0; r < EACH; ++r) {
      const i32 index = metal::min(first + r, columns - 1) * depth + k;
      gates[r] = accumulate(gates[r], xs, data, scales, index);
      if (GATED) ups[r] = accumulate(ups[r], xs, up_data, up_scales, index);
    }
    if (step % kCarried) continue;
    if (NORMED) squares = carry(squares_total, squares);
    FR_UNROLL for (int r = 0; r < EACH; ++r) {
      gates[r] = carry(gate_totals[r], gates[r]);
      if (GATED) ups[r] = carry(up_totals[r], ups[r]);
    }
  }

  // The RMS is known only after the loop, so the finished sums are divided by it.
  const f32 scale = NORMED ? inverse_rms(metal::simd_sum(squares_total + squares), x, row * depth, depth, eps) : 1.0f;
  FR_UNROLL for (int r = 0; r < EACH; ++r) {
    f32 value = metal::simd_sum(gate_totals[r] + gates[r]) * scale;
    if (BIASED) value += f32(bias[metal::min(first + r, columns - 1)]);
    value = ACTIVATION(value);
    if (GATED) value *= metal::simd_sum(up_totals[r] + ups[r]) * scale;
    if (lane == 0 && first + r < columns) {
      const i32 at = row * columns + first + r;
      out[at] = OUT_TYPE(ADDS ? value + f32(residual[at]) : value);
    }
  }
}
