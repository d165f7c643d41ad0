// What matvec.cu and matvec_batch.cu share: a workgroup's rows of the weights, and the epilogue.

constexpr int kWarps = THREADS / 32, kMatrices = 1 + GATED;
constexpr int kScale = W == FP8 ? FP8 : F16;  // a format as wide as a scale

struct Matrix {
  const void *data, *scales;
};

FR_INLINE Matrix from_row(const void* data, const void* scales, int row) {
  const i64 start = i64(row) * DEPTH;
  return {address_of<W>(data, start), address_of<kScale>(scales, start / kBlock)};
}

// Prefetches `size` bytes into L2. That is safe before fr_await_predecessors, because L2 is
// coherent: if the previous kernel writes these bytes later, the write is still seen.
FR_INLINE void prefetch(const u8* begin, int size) {
#if __CUDA_ARCH__ >= 900
  constexpr int kPiece = 4096;
  const u64 first = __cvta_generic_to_global(begin) & ~15ull;
  if (threadIdx.x % 32) return;
#pragma unroll 1
  for (int at = threadIdx.x / 32 * kPiece; at < size - 15; at += kWarps * kPiece) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first + at),
                 "r"(min(kPiece, size - at & ~15)));
  }
#endif
}

FR_INLINE void prefetch_weights(const Matrix (&matrices)[2], int rows) {
  FR_UNROLL for (int m = 0; m < kMatrices; ++m) {
    prefetch(static_cast<const u8*>(matrices[m].data), rows * (DEPTH * bits_of(W) / 8));
    if (kScaled) {
      const int row_bytes = DEPTH / kBlock * bits_of(kScale) / 8;
      prefetch(static_cast<const u8*>(matrices[m].scales), rows * row_bytes);
    }
  }
}

// The functions that the option ACTIVATION may name.
FR_INLINE f32 identity(f32 x) { return x; }
FR_INLINE f32 relu(f32 x) { return x < 0 ? 0 : x; }
FR_INLINE f32 silu(f32 x) { return __fdividef(x, 1 + expf(-x)); }
FR_INLINE f32 gelu(f32 x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
FR_INLINE f32 gelu_tanh(f32 x) {
  return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
}

// An element of the result, from its sum with each matrix.
FR_INLINE f32 finished(const f32 (&sums)[2], f32 bias, f32 residual) {
  f32 value = ACTIVATION(BIASED ? sums[0] + bias : sums[0]);
  if (GATED) value *= sums[1];
  return ADDS ? value + residual : value;
}
