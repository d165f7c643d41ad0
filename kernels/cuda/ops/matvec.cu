// One row of activations times a weight matrix, at the speed of memory.
//
// A group takes up to THREADS consecutive rows of the weights, and asks L2 for them while the
// kernel before it still runs. A team of SPLIT warps reads a row in chunks of 16 bytes. A thread
// always has the same chunks, so its part of x stays in registers, and it loads BATCH rows while it
// multiplies the last BATCH.
//
// Options: the types X, W, NORM, RESIDUAL and OUT; NORMED, GATED (with SiLU) and ADDS; DEPTH,
// THREADS, SPLIT and BATCH. x, the norm and every row of the weights start on 16 bytes.

constexpr int kWarps = THREADS / 32, kTeams = kWarps / SPLIT, kTeamSize = 32 * SPLIT;
constexpr int kPerChunk = 128 / bits_of(W), kChunks = DEPTH / kPerChunk;
constexpr int kEach = (kChunks + kTeamSize - 1) / kTeamSize;  // chunks of a row in one thread
constexpr int kMatrices = 1 + GATED, kLines = BATCH * kMatrices;
constexpr int kQuads = DEPTH / 4, kRounds = (kQuads + THREADS - 1) / THREADS;

struct Matrix {
  const void *data, *scales;
};

struct Batch {
  u32 words[kLines][kEach][4], scales[kLines][kEach];
};

// Safe before fr_await_predecessors, since L2 is where all multiprocessors agree.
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

// Weights are read once, so they make way in the caches for activations and code.
FR_INLINE void load_once(u32 (&words)[4], const u8* p) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(p), "l"(policy));
}

// Loads this thread's chunks of every kTeams-th row from `first`, but none from `count` on.
FR_INLINE void load_batch(Batch& batch, const Matrix (&matrices)[2], int first, int count) {
  UNROLL for (int line = 0; line < kLines; ++line) {
    const Matrix& matrix = matrices[line % kMatrices];
    const int row = first + line / kMatrices * kTeams;
    UNROLL for (int c = 0; c < kEach; ++c) {
      const int chunk = c * kTeamSize + threadIdx.x % kTeamSize;
      if (row >= count || (kChunks % kTeamSize && chunk >= kChunks)) continue;
      const u32 index = row * kChunks + chunk;
      load_once(batch.words[line][c], static_cast<const u8*>(matrix.data) + 16ull * index);
      if (kScaled) batch.scales[line][c] = load_scale(matrix.scales, index / (kBlock / kPerChunk));
    }
  }
}

template <int Format>
FR_INLINE float4 load_quad(const void* array, i64 quad) {
  if (Format == F32) return static_cast<const float4*>(array)[quad];
  const uint2 pairs = static_cast<const uint2*>(array)[quad];
  const u32 words[] = {pairs.x, pairs.y};
  return {element<Format>(words, 0), element<Format>(words, 1), element<Format>(words, 2),
          element<Format>(words, 3)};
}

// Gives this thread its elements of x times the norm's weights, and each warp's sum of squares.
// They pass through shared memory, padded against bank conflicts, to be loaded in whole lines.
FR_INLINE void distribute(f32 (&xs)[kEach][kPerChunk], f32* squares, const void* x,
                          const void* norm) {
  float4* const staged = reinterpret_cast<float4*>(fr_dynamic_shared);
  float4 values[kRounds], weights[kRounds];
  UNROLL for (int i = 0; i < kRounds; ++i) {
    const int quad = min(i * THREADS + threadIdx.x, kQuads - 1);
    values[i] = load_quad<X>(x, quad);
    if (NORMED) weights[i] = load_quad<NORM>(norm, quad);
  }
  f32 sum = 0;
  UNROLL for (int i = 0; i < kRounds; ++i) {
    const int quad = i * THREADS + threadIdx.x;
    if (kQuads % THREADS && quad >= kQuads) break;
    const float4 v = values[i], w = NORMED ? weights[i] : float4{1, 1, 1, 1};
    sum += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
    staged[quad + quad / 8] = NORMED ? float4{v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w} : v;
  }
  __syncthreads();
  UNROLL for (int c = 0; c < kEach; ++c) {
    UNROLL for (int e = 0; e < kPerChunk; e += 4) {
      const u32 quad = ((c * kTeamSize + threadIdx.x % kTeamSize) * kPerChunk + e) / 4;
      const float4 v =
          kChunks % kTeamSize == 0 || quad < kQuads ? staged[quad + quad / 8] : float4{};
      xs[c][e] = v.x, xs[c][e + 1] = v.y, xs[c][e + 2] = v.z, xs[c][e + 3] = v.w;
    }
  }
  if (NORMED) squares[threadIdx.x / 32] = fr_simd_sum(sum);
}

// Sums each line over the warp. Lines are halved along with the lanes, so that this takes about one
// shuffle for each; lane n ends with line n / (32 / kLines).
FR_INLINE f32 sum_lines(f32 (&sums)[kLines]) {
  UNROLL for (int step = 0; step < 5; ++step) {
    const int distance = 16 >> step, half = kLines >> (step + 1);
    const bool upper = threadIdx.x & distance;
    if (!half) sums[0] += __shfl_xor_sync(~0u, sums[0], distance);
    UNROLL for (int i = 0; i < half; ++i) {
      const f32 kept = upper ? sums[i + half] : sums[i], given = upper ? sums[i] : sums[i + half];
      sums[i] = kept + __shfl_xor_sync(~0u, given, distance);
    }
  }
  return sums[0];
}

FR_INLINE f32 multiply(const Batch& batch, const f32 (&xs)[kEach][kPerChunk]) {
  f32 sums[kLines] = {};
  UNROLL for (int line = 0; line < kLines; ++line) {
    UNROLL for (int c = 0; c < kEach; ++c) {
      f32 dot = 0;
      UNROLL for (int e = 0; e < kPerChunk; ++e) {
        dot = fmaf(element<W>(batch.words[line][c], e), xs[c][e], dot);
      }
      sums[line] = fmaf(dot, kScaled ? decode_scale(batch.scales[line][c]) : 1, sums[line]);
    }
  }
  return sum_lines(sums);
}

// 1 / sqrt(squares / DEPTH + eps). If the squares left the range of an f32, the row `x` is summed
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

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    ENTRY(const void* x, const void* data, const void* scales, const void* up_data,
          const void* up_scales, const void* norm, const void* residual, void* out, int columns,
          f32 eps, int share, int early) {
  __shared__ f32 parts[kMatrices][SPLIT][THREADS], squares[kWarps];
  constexpr int kScale = W == FP8 ? FP8 : F16;
  const int begin = blockIdx.x * share, count = min(share, columns - begin);
  const i64 start = i64(begin) * DEPTH;
  const Matrix matrices[] = {
      {address_of<W>(data, start), address_of<kScale>(scales, start / kBlock)},
      {address_of<W>(up_data, start), address_of<kScale>(up_scales, start / kBlock)}};
  UNROLL for (int m = 0; m < kMatrices; ++m) {
    const int elements = min(early, count) * DEPTH;
    prefetch(static_cast<const u8*>(matrices[m].data), elements / kPerChunk * 16);
    if (kScaled) {
      prefetch(static_cast<const u8*>(matrices[m].scales), elements / kBlock * bits_of(kScale) / 8);
    }
  }
  if (NORMED && blockIdx.x == 0) prefetch(static_cast<const u8*>(norm), DEPTH * bits_of(NORM) / 8);
  fr_await_predecessors();

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, team = warp / SPLIT;
  const i64 at = i64(blockIdx.y) * columns + begin + threadIdx.x;
  Batch batches[2] = {};
  load_batch(batches[0], matrices, team, count);
  const f32 addend = ADDS && threadIdx.x < count ? load<RESIDUAL>(residual, at) : 0;
  f32 xs[kEach][kPerChunk];
  const u8* const x_row = address_of<X>(x, i64(blockIdx.y) * DEPTH);
  distribute(xs, squares, x_row, norm);

  for (int first = team; first < count;) {
    UNROLL for (int b = 0; b < 2; ++b) {
      if (first >= count) break;
      load_batch(batches[1 - b], matrices, first + BATCH * kTeams, count);
      const f32 sum = multiply(batches[b], xs);
      const int line = lane / (32 / kLines), row = first + line / kMatrices * kTeams;
      if (lane % (32 / kLines) == 0 && row < count)
        parts[line % kMatrices][warp % SPLIT][row] = sum;
      first += BATCH * kTeams;
    }
  }
  __syncthreads();

  if (threadIdx.x >= count) return;
  f32 total = 0, sums[2] = {};
  UNROLL for (int w = 0; w < kWarps * NORMED; ++w) total += squares[w];
  UNROLL for (int m = 0; m < kMatrices; ++m) {
    UNROLL for (int s = 0; s < SPLIT; ++s) sums[m] += parts[m][s][threadIdx.x];
  }
  if (NORMED) {
    const f32 scale = inverse_rms(total, x_row, eps);
    sums[0] *= scale, sums[1] *= scale;
  }
  const f32 value = GATED ? __fdividef(sums[0], 1 + expf(-sums[0])) * sums[1] : sums[0];
  store<OUT>(out, at, ADDS ? value + addend : value);
}
