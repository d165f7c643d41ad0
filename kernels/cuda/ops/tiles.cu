// The entry of a tiled product, around the `multiply` of mma.cu or wgmma.cu.
//
// Options: the types X, W, RESIDUAL and OUT, and ADDS. When X is INT8 this is gemm_i8, which takes
// A_STEP and B_STEP.

// Stores `value(row, column, sum)` for this group's tile.
template <class Value>
FR_INLINE void make_tile(const void* x, const void* data, const void* scales, void* out, int rows,
                         int columns, int depth, Value value) {
  // Groups go down bands of 16 tiles, so that those that run together share operands in L2.
  constexpr int kBand = 16;
  const int down = (rows + kTileRows - 1) / kTileRows, across = gridDim.x / down;
  const int band = blockIdx.x / (kBand * across), within = blockIdx.x % (kBand * across);
  const int height = min(kBand, down - band * kBand);
  const int top = (band * kBand + within % height) * kTileRows;
  const int left = within / height * kTileColumns;
  const bool paired = columns % 2 == 0 && reinterpret_cast<u64>(out) % 8 == 0;

  fr_await_predecessors();
  multiply(x, data, scales, rows, columns, depth, top, left,
           [&](int row, int column, f32 sum, f32 next) {
             if (row >= rows || column >= columns) return;
             const int at = row * columns + column;
             const f32 first = value(row, column, sum);
             const f32 second = value(row, min(column + 1, columns - 1), next);
             if (!paired) {
               store<OUT>(out, at, first);
               if (column + 1 < columns) store<OUT>(out, at + 1, second);
             } else if (OUT == F32) {
               static_cast<float2*>(out)[at / 2] = {first, second};
             } else {
               static_cast<u32*>(out)[at / 2] = pack_pair<OUT>(first, second);
             }
           });
}

#if X == INT8
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    ENTRY(const void* a, const void* b, const f32* a_scales, const f32* b_scales, void* out,
          int rows, int columns, int depth) {
  // No output overlaps a scale, and __ldg says so, which lets loads pass the stores before them.
  make_tile(a, b, b, out, rows, columns, depth, [&](int row, int column, f32 sum) {
    return sum * (__ldg(a_scales + row * A_STEP) * __ldg(b_scales + column * B_STEP));
  });
}
#else
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    ENTRY(const void* x, const void* data, const void* scales, const void* residual, void* out,
          int rows, int columns, int depth) {
  make_tile(x, data, scales, out, rows, columns, depth, [&](int row, int column, f32 sum) {
    return ADDS ? sum + load<RESIDUAL>(residual, row * columns + column) : sum;
  });
}
#endif
