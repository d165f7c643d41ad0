// One row of activations times a weight matrix. Memory bandwidth limits its speed.
//
// A workgroup takes consecutive rows of the weights. Its warps form teams of SPLIT warps. A team
// reads one row at a time, in chunks of 16 bytes. A thread reads the same chunks of every row, so
// its elements of x stay in registers. A team has two batches of BATCH rows in flight.
//
// While earlier kernels still run, it loads its first two batches, the norm's weights and the bias,
// and prefetches more of its rows into L2. ROUNDS is 1 or 2 if a team has only that many batches,
// and otherwise 0.
//
// Options: the types X, W, NORM, BIAS, RESIDUAL and OUT; NORMED, BIASED, GATED, ADDS (a residual)
// and LIMITED (to `live_rows` of x); the function ACTIVATION; DEPTH, the length of a row; and
// THREADS, SPLIT, BATCH, ROUNDS and RESIDENT.
//
// _MatvecPlan in ops/_cuda.py chooses those sizes. It meets the static_asserts below, and also
// these conditions, which are not known at compile time:
//   - rows_per_group is at most THREADS, since each row's result is finished by one thread.
//   - Dynamic shared memory has kQuadsPerLine + 1 quads for each line of x, whole or partial.
//   - x, the norm's weights and each row of the weights start on a multiple of 16 bytes.

constexpr int kTeams = kWarps / SPLIT, kTeamSize = 32 * SPLIT;
constexpr int kPerChunk = 128 / bits_of(W);  // weights
constexpr int kChunks = DEPTH / kPerChunk;   // in a row
constexpr int kChunksPerThread = (kChunks + kTeamSize - 1) / kTeamSize;
constexpr int kSums = BATCH * kMatrices;  // dot products in a batch

// x is staged in shared memory as quads of four f32. One quad of padding follows each line of 128
// bytes, against bank conflicts.
constexpr int kQuads = DEPTH / 4, kQuadsPerLine = 8;
constexpr int kQuadsPerThread = (kQuads + THREADS - 1) / THREADS;

static_assert(THREADS % kTeamSize == 0, "a workgroup must be a whole number of teams");
static_assert(kSums <= 32 && (kSums & (kSums - 1)) == 0, "sum_over_warp halves the sums");
static_assert(DEPTH % kPerChunk == 0, "a row must be a whole number of chunks");
static_assert(kChunksPerThread * kPerChunk <= 64, "a thread's part of x must fit in registers");

// One thread's chunks of a batch, and the scale of each chunk.
struct Batch {
  u32 words[kSums][kChunksPerThread][4], scales[kSums][kChunksPerThread];
};

// Loads a chunk with cache hints. Weights are read only once, so they should not evict activations
// and code.
FR_INLINE void load_once(u32 (&words)[4], const u8* p) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(p), "l"(policy));
}

// Loads this thread's chunks of the rows `first`, `first + kTeams` and so on. It skips any row from
// `count` on.
FR_INLINE void load_batch(Batch& batch, const Matrix (&matrices)[2], int first, int count) {
  FR_UNROLL for (int dot_id = 0; dot_id < kSums; ++dot_id) {
    const Matrix& matrix = matrices[dot_id % kMatrices];
    const int row = first + dot_id / kMatrices * kTeams;
    FR_UNROLL for (int c = 0; c < kChunksPerThread; ++c) {
      const int chunk = c * kTeamSize + threadIdx.x % kTeamSize;
      if (row >= count || (kChunks % kTeamSize && chunk >= kChunks)) continue;
      const u32 index = row * kChunks + chunk;
      load_once(batch.words[dot_id][c], static_cast<const u8*>(matrix.data) + 16ull * index);
      if (kScaled) {
        batch.scales[dot_id][c] = load_scale(matrix.scales, index / (kBlock / kPerChunk));
      }
    }
  }
}

// A thread's share of x or of the norm's weights, in the order of memory.
template <int Format>
FR_INLINE void load_quads(float4 (&quads)[kQuadsPerThread], const void* array) {
  FR_UNROLL for (int i = 0; i < kQuadsPerThread; ++i) {
    quads[i] = load_quad<Format>(array, min(i * THREADS + threadIdx.x, kQuads - 1));
  }
}

// Loads into `xs` this thread's elements of x times the norm's weights, and into `squares` each
// warp's sum of the squares of x. The elements pass through shared memory, so that the loads from
// global memory are coalesced.
FR_INLINE void load_x(f32 (&xs)[kChunksPerThread][kPerChunk], f32* squares, const void* x,
                      const float4 (&weights)[kQuadsPerThread]) {
  float4* const staged = reinterpret_cast<float4*>(fr_dynamic_shared);
  float4 values[kQuadsPerThread];
  load_quads<X>(values, x);
  f32 sum = 0;
  FR_UNROLL for (int i = 0; i < kQuadsPerThread; ++i) {
    const int quad = i * THREADS + threadIdx.x;
    if (kQuads % THREADS && quad >= kQuads) break;
    const float4 v = values[i], w = NORMED ? weights[i] : float4{1, 1, 1, 1};
    sum += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
    staged[quad + quad / kQuadsPerLine] =
        NORMED ? float4{v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w} : v;
  }
  __syncthreads();
  FR_UNROLL for (int c = 0; c < kChunksPerThread; ++c) {
    FR_UNROLL for (int e = 0; e < kPerChunk; e += 4) {
      const u32 quad = ((c * kTeamSize + threadIdx.x % kTeamSize) * kPerChunk + e) / 4;
      const float4 v = kChunks % kTeamSize == 0 || quad < kQuads
                           ? staged[quad + quad / kQuadsPerLine]
                           : float4{};
      xs[c][e] = v.x, xs[c][e + 1] = v.y, xs[c][e + 2] = v.z, xs[c][e + 3] = v.w;
    }
  }
  if (NORMED) squares[threadIdx.x / 32] = fr_simd_sum(sum);
}

// Sums each of `sums` over the warp, and returns to lane n the total of sums[n / (32 / kSums)]. At
// each step of the butterfly a lane hands half of its sums to its partner, so that all the sums
// together take about one shuffle each.
FR_INLINE f32 sum_over_warp(f32 (&sums)[kSums]) {
  FR_UNROLL for (int step = 0; step < 5; ++step) {
    const int distance = 16 >> step, half = kSums >> (step + 1);
    const bool upper = threadIdx.x & distance;
    if (!half) sums[0] += __shfl_xor_sync(~0u, sums[0], distance);
    FR_UNROLL for (int i = 0; i < half; ++i) {
      const f32 kept = upper ? sums[i + half] : sums[i], given = upper ? sums[i] : sums[i + half];
      sums[i] = kept + __shfl_xor_sync(~0u, given, distance);
    }
  }
  return sums[0];
}

// The warp's part of the batch's dot products, spread over the lanes as by sum_over_warp.
FR_INLINE f32 multiply(const Batch& batch, const f32 (&xs)[kChunksPerThread][kPerChunk]) {
  f32 sums[kSums] = {};
  FR_UNROLL for (int dot_id = 0; dot_id < kSums; ++dot_id) {
    FR_UNROLL for (int c = 0; c < kChunksPerThread; ++c) {
      f32 dot = 0;
      FR_UNROLL for (int e = 0; e < kPerChunk; ++e) {
        dot = fmaf(element<W>(batch.words[dot_id][c], e), xs[c][e], dot);
      }
      sums[dot_id] = fmaf(dot, kScaled ? decode_scale(batch.scales[dot_id][c]) : 1, sums[dot_id]);
    }
  }
  return sum_over_warp(sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    ENTRY(const void* x, const void* data, const void* scales, const void* up_data,
          const void* up_scales, const void* norm, const void* bias, const void* residual,
          void* out, int columns, f32 eps, int rows_per_group, int prefetch_rows, int live_rows) {
  // parts[m][w][r] is the sum of a team's warp w over row r of matrix m.
  __shared__ f32 parts[kMatrices][SPLIT][THREADS], squares[kWarps];
  fr_launch_successors();
  if (LIMITED && blockIdx.y >= live_rows) return fr_await_predecessors();
  const int begin = blockIdx.x * rows_per_group, count = min(rows_per_group, columns - begin);
  const Matrix matrices[] = {from_row(data, scales, begin), from_row(up_data, up_scales, begin)};
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, team = warp / SPLIT;
  constexpr int kStride = BATCH * kTeams, kHeld = ROUNDS == 1 ? 1 : 2;
  Batch batches[kHeld] = {};
  FR_UNROLL for (int b = 0; b < kHeld; ++b) {
    load_batch(batches[b], matrices, team + b * kStride, count);
  }
  if (!ROUNDS) prefetch_weights(matrices, kHeld * kStride, min(prefetch_rows, count));
  float4 norm_weights[kQuadsPerThread];
  if (NORMED) load_quads<NORM>(norm_weights, norm);
  const f32 offset = BIASED && threadIdx.x < count ? load<BIAS>(bias, begin + threadIdx.x) : 0;
  const i64 at = i64(blockIdx.y) * columns + begin + threadIdx.x;
  const u8* const x_row = address_of<X>(x, i64(blockIdx.y) * DEPTH);
  fr_await_predecessors();

  const f32 addend = ADDS && threadIdx.x < count ? load<RESIDUAL>(residual, at) : 0;
  f32 xs[kChunksPerThread][kPerChunk];
  load_x(xs, squares, x_row, norm_weights);

  int first = team;
  do {
    FR_UNROLL for (int b = 0; b < kHeld; ++b) {
      if (!ROUNDS && first >= count) break;
      const f32 sum = multiply(batches[b], xs);
      if (!ROUNDS) load_batch(batches[b], matrices, first + kHeld * kStride, count);
      const int dot_id = lane / (32 / kSums), row = first + dot_id / kMatrices * kTeams;
      if (lane % (32 / kSums) == 0 && row < count)
        parts[dot_id % kMatrices][warp % SPLIT][row] = sum;
      first += kStride;
    }
  } while (!ROUNDS && first < count);
  __syncthreads();

  // Thread r finishes row r.
  if (threadIdx.x >= count) return;
  f32 total = 0, sums[2] = {};
  FR_UNROLL for (int w = 0; w < kWarps * NORMED; ++w) total += squares[w];
  FR_UNROLL for (int m = 0; m < kMatrices; ++m) {
    FR_UNROLL for (int s = 0; s < SPLIT; ++s) sums[m] += parts[m][s][threadIdx.x];
  }
  if (NORMED) {
    const f32 scale = inverse_rms(total, x_row, eps);
    sums[0] *= scale, sums[1] *= scale;
  }
  store<OUT>(out, at, finished(sums, offset, addend));
}
