// What the matvecs share: a workgroup's rows of the weights, and the norm.

constexpr int kWarps = THREADS / 32;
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

// Prefetches the rows from `first` to `end`.
FR_INLINE void prefetch_weights(const Matrix (&matrices)[2], int first, int end) {
  FR_UNROLL for (int m = 0; m < kMatrices; ++m) {
    const auto [data, scales] = from_row(matrices[m].data, matrices[m].scales, first);
    prefetch(static_cast<const u8*>(data), (end - first) * (DEPTH * bits_of(W) / 8));
    if (kScaled) {
      const int row_bytes = DEPTH / kBlock * bits_of(kScale) / 8;
      prefetch(static_cast<const u8*>(scales), (end - first) * row_bytes);
    }
  }
}

// 1 / sqrt(squares / DEPTH + eps). If the squares overflowed or underflowed, the row `x` is summed
// again, scaled by a power of two.
FR_INLINE f32 inverse_rms(f32 squares, const void* x, f32 eps) {
  const f32 mean = squares * (1.f / DEPTH) + eps;
  if (__builtin_expect(!isinf(mean) && !(mean < 0x1p-100f), 1)) return rsqrtf(mean);
  const f32 factor = mean > 1 ? 0x1p-80f : 0x1p80f;
  f32 total = 0, part = 0;
#pragma unroll 1
  for (int k = 0; k < DEPTH; ++k) {
    const f32 scaled = load<X>(x, k) * factor;
    part = fmaf(scaled, scaled, part);
    carry(total, part);
  }
  return rsqrtf(total * (1.f / DEPTH) + eps * factor * factor) * factor;
}
