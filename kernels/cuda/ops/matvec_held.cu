// A few rows of activations times a small matrix of 16-bit weights, on the tensor cores.
//
// Latency bounds such a product. So the grid holds the whole matrix in its registers, and loads it
// while earlier kernels still run. After the wait there is one round trip to L2, for x.
//
// A workgroup takes STRIPS strips of 16 rows from each matrix (grid axis 0), and OCTETS groups of 8
// rows of x (grid axis 1). Its warps take turns along K, in blocks of 32, and then add up their
// sums in order. With a norm, x is rounded before it is divided by its RMS, which only bf16 has the
// range for.
//
// Options: the types X, W, NORM, BIAS, RESIDUAL and OUT; NORMED, BIASED, GATED and ADDS (a
// residual); the function ACTIVATION; DEPTH, the length of a row; THREADS, STRIPS and OCTETS. x,
// the weights and the norm's weights start on a multiple of 16 bytes.

constexpr FrHalf kHalf = W == F16 ? kFrF16 : kFrBf16;
constexpr FrOperands kOperands = W == F16 ? kFrOfF16 : kFrOfBf16;
constexpr int kStrips = STRIPS * kMatrices, kColumns = 16 * STRIPS, kRows = 8 * OCTETS;
constexpr int kBlocks = DEPTH / kBlock, kOwnBlocks = (kBlocks + kWarps - 1) / kWarps;
constexpr int kOwnResults = (kRows * kColumns + THREADS - 1) / THREADS;

static_assert(DEPTH % kBlock == 0, "a row must be a whole number of blocks");
static_assert(!NORMED || W == BF16, "x before its norm may not fit f16");

template <int Format>
using Eight = FrVector<u32, bits_of(Format) / 4>;

FR_INLINE bool has_block(int n) {
  return (n + 1) * kWarps <= kBlocks || n * kWarps + threadIdx.x / 32 < kBlocks;
}

// The lane's elements of the warp's block `n` of a row, or zeros past the row's end. The order of a
// sum's terms is free, so those are a consecutive quarter of the block.
template <int Format>
FR_INLINE Eight<Format> load_eight(const void* array, int row, int n) {
  const int at = (row * kBlocks + n * kWarps + threadIdx.x / 32) * 4 + lane_quarter();
  return has_block(n) ? static_cast<const Eight<Format>*>(array)[at] : Eight<Format>{};
}

// x times the norm's weights, in the type of the weights. Adds the squares of x to `squares`.
FR_INLINE Eight<W> operand_of(const Eight<X>& x, const Eight<NORM>& gains, f32& squares) {
  if constexpr (X == W && !NORMED) return reinterpret_cast<const Eight<W>&>(x);
  Eight<W> rounded;
  FR_UNROLL for (int n = 0; n < 4; ++n) {
    f32 pair[2];
    FR_UNROLL for (int e = 0; e < 2; ++e) {
      const f32 value = element<X>(x.at, 2 * n + e);
      squares = fmaf(value, value, squares);
      pair[e] = NORMED ? value * element<NORM>(gains.at, 2 * n + e) : value;
    }
    rounded.at[n] = fr_round_pair<kHalf>(pair[0], pair[1]);
  }
  return rounded;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    ENTRY(const void* x, const void* data, const void* up_data, const void* norm, const void* bias,
          const void* residual, void* out, int columns, f32 eps, int live_rows) {
  // The pitch is padded against bank conflicts.
  __shared__ f32 parts[kWarps][kRows][16 * kStrips + 4], squares[kRows][kWarps];
  fr_launch_successors();
  const int left = blockIdx.x * kColumns, top = blockIdx.y * kRows, warp = threadIdx.x / 32;
  if (top >= live_rows) return fr_await_predecessors();

  // A row past `columns` or `live_rows` repeats the last one, and its sums are never stored.
  Eight<W> weights[kOwnBlocks][kStrips][2];
  Eight<NORM> gains[kOwnBlocks];
  FR_UNROLL for (int n = 0; n < kOwnBlocks; ++n) {
    FR_UNROLL for (int s = 0; s < 2 * kStrips; ++s) {
      const int row = min(left + s % (2 * STRIPS) * 8 + lane_row(), columns - 1);
      weights[n][s / 2][s % 2] = load_eight<W>(s < 2 * STRIPS ? data : up_data, row, n);
    }
    if (NORMED) gains[n] = load_eight<NORM>(norm, 0, n);
  }
  const auto row_of = [&](int result) { return (result * THREADS + threadIdx.x) / kColumns; };
  const auto column_of = [&](int result) { return (result * THREADS + threadIdx.x) % kColumns; };
  const auto is_live = [&](int r) {
    return row_of(r) < min(kRows, live_rows - top) && left + column_of(r) < columns;
  };
  const auto index_of = [&](int r) { return (top + row_of(r)) * columns + left + column_of(r); };
  f32 offsets[kOwnResults] = {}, addends[kOwnResults] = {};
  FR_UNROLL for (int r = 0; r < kOwnResults * BIASED; ++r) {
    if (is_live(r)) offsets[r] = load<BIAS>(bias, left + column_of(r));
  }
  fr_await_predecessors();

  FR_UNROLL for (int r = 0; r < kOwnResults * ADDS; ++r) {
    if (is_live(r)) addends[r] = load<RESIDUAL>(residual, index_of(r));
  }
  FR_UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    const int row = min(top + 8 * octet + lane_row(), live_rows - 1);
    f32 sums[kStrips][4] = {}, own_squares = 0;
    FR_UNROLL for (int n = 0; n < kOwnBlocks; ++n) {
      const Eight<W> b = operand_of(load_eight<X>(x, row, n), gains[n], own_squares);
      FR_UNROLL for (int k = 0; k < 4; k += 2) {
        FR_UNROLL for (int s = 0; s < kStrips; ++s) {
          const auto& [upper, lower] = weights[n][s];
          const FrBlock16 a = {{upper.at[k], lower.at[k], upper.at[k + 1], lower.at[k + 1]}};
          fr_mma_step<kOperands>(sums[s], sums[s] + 2, a, b.at[k], b.at[k + 1]);
        }
      }
    }
    FR_UNROLL for (int n = 0; n < 4 * kStrips; ++n) {
      const int column = n / 2 * 8 + lane_row();
      parts[warp][8 * octet + 2 * lane_quarter() + n % 2][column] = sums[n / 4][n % 4];
    }
    if (!NORMED) continue;
    FR_UNROLL for (int d = 1; d < 4; d *= 2) own_squares += __shfl_xor_sync(~0u, own_squares, d);
    squares[8 * octet + lane_row()][warp] = own_squares;
  }
  __syncthreads();

  FR_UNROLL for (int r = 0; r < kOwnResults; ++r) {
    if (!is_live(r)) continue;
    f32 totals[2] = {}, all_squares = 0;
    FR_UNROLL for (int w = 0; w < kWarps; ++w) {
      FR_UNROLL for (int m = 0; m < kMatrices; ++m) {
        totals[m] += parts[w][row_of(r)][m * kColumns + column_of(r)];
      }
      if (NORMED) all_squares += squares[row_of(r)][w];
    }
    if (NORMED) {
      const f32 scale = inverse_rms(all_squares, address_of<X>(x, (top + row_of(r)) * DEPTH), eps);
      totals[0] *= scale, totals[1] *= scale;
    }
    store<OUT>(out, index_of(r), finished(totals, offsets[r], addends[r]));
  }
}
