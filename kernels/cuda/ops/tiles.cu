// The entry point of a tiled product. It calls the `multiply` of mma.cu or of wgmma.cu.
//
// Options: the types X, W, RESIDUAL and OUT, and ADDS (a residual). When X is INT8 this is gemm_i8,
// which takes A_STEP and B_STEP, the strides of its scales.

// Computes this workgroup's tile, and stores `value(row, column, sum)` for each of its elements.
template <class Value>
FR_INLINE void make_tile(const void* x, const void* data, const void* scales, void* out, int rows,
                         int columns, int depth, Value value) {
  // Tiles are numbered column by column within bands of 16 rows of tiles, so that workgroups that
  // run at the same time share operands in L2.
  constexpr int kBand = 16;
  const int down = (rows + kTileRows - 1) / kTileRows, across = gridDim.x / down;
  const int band = blockIdx.x / (kBand * across), within = blockIdx.x % (kBand * across);
  const int height = min(kBand, down - band * kBand);
  const int top = (band * kBand + within % height) * kTileRows;
  const int left = within / height * kTileColumns;
  const bool paired = columns % 2 == 0 && reinterpret_cast<u64>(out) % 8 == 0;

  fr_await_predecessors();
  Sum sums[kSums] = {};
  multiply(sums, x, data, scales, rows, columns, depth, top, left);

  // `value` may load from memory. All the values are computed before the first store, so that those
  // loads are in flight together.
  f32 values[kSums];
  UNROLL for (int i = 0; i < kSums; ++i) {
    values[i] =
        value(min(top + row_of(i), rows - 1), min(left + column_of(i), columns - 1), sums[i]);
  }
  const auto inside = [&](int i) {
    return top + row_of(i) < rows && left + column_of(i) < columns;
  };
  const auto place = [&](int i) { return u32(top + row_of(i)) * columns + left + column_of(i); };
  if (!paired) {
    UNROLL for (int i = 0; i < kSums; ++i) {
      if (inside(i)) store<OUT>(out, place(i), values[i]);
    }
    return;
  }
  UNROLL for (int i = 0; i < kSums; i += 2) {
    if (!inside(i)) continue;
    if (OUT == F32) static_cast<float2*>(out)[place(i) / 2] = {values[i], values[i + 1]};
    if (OUT != F32) static_cast<u32*>(out)[place(i) / 2] = pack_pair<OUT>(values[i], values[i + 1]);
  }
}

#if X == INT8
extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    ENTRY(const void* a, const void* b, const f32* a_scales, const f32* b_scales, void* out,
          int rows, int columns, int depth) {
  make_tile(a, b, b, out, rows, columns, depth, [&](int row, int column, f32 sum) {
    return sum * (a_scales[row * A_STEP] * b_scales[column * B_STEP]);
  });
}
#else
extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    ENTRY(const void* x, const void* data, const void* scales, const void* residual, void* out,
          int rows, int columns, int depth) {
  make_tile(x, data, scales, out, rows, columns, depth, [&](int row, int column, f32 sum) {
    return ADDS ? sum + load<RESIDUAL>(residual, row * columns + column) : sum;
  });
}
#endif
