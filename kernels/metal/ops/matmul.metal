// Many rows of x times the weights. Dense weights go to matmul2d as they are. Quantized weights
// (the option SCALED) are first decoded into threadgroup memory, one block of each row at a time.
//
// How matmul2d rounds a long sum is not documented. With the option SHORT_SUMS it sums only one
// block at a time, and that sum is added in f32.

kernel void ENTRY(device X_TYPE* x [[buffer(0)]],
                  device uchar* data [[buffer(1)]],
                  device const uchar* scales [[buffer(2)]],
                  device const RESIDUAL_TYPE* residual [[buffer(3)]],
                  device OUT_TYPE* out [[buffer(4)]],
                  constant i32& rows [[buffer(5)]],
                  constant i32& columns [[buffer(6)]],
                  constant i32& depth [[buffer(7)]],
                  uint2 group [[threadgroup_position_in_grid]],
                  uint self [[thread_index_in_threadgroup]]) {
  const i32 top = i32(group.x) * TILE, left = i32(group.y) * TILE;

  const i32 stride = SCALED || SHORT_SUMS ? i32(kBlock) : depth;  // elements of K in one matmul2d
  const metal::array<i32, 2> strides{1, depth};
  typedef Matrix<device X_TYPE> XTile;
#if SCALED
  enum : int { kDecoded = TILE * kBlock, kRun = kDecoded / (32 * SIMD_GROUPS) };
  threadgroup f32 decoded[kDecoded];
  const i32 mine = i32(self) * kRun;
  const i32 start = metal::min(left + mine / kBlock, columns - 1) * depth + mine % kBlock;
  typedef Matrix<threadgroup f32> WTile;
  constexpr auto descriptor = TILE_PRODUCT(kBlock);
#else
  device W_TYPE* const w = reinterpret_cast<device W_TYPE*>(data);
  typedef Matrix<device W_TYPE> WTile;
  constexpr auto descriptor = TILE_PRODUCT(kWholeDepth);
#endif
  matmul2d<descriptor, Scope> product;
  auto sums = product.get_destination_cooperative_tensor<XTile, WTile, f32>();
  FOR_EACH_HELD(sums, i) sums[i] = 0.0f;
#if SHORT_SUMS
  auto parts = product.get_destination_cooperative_tensor<XTile, WTile, f32>();
  auto totals = product.get_destination_cooperative_tensor<XTile, WTile, f32>();
  FOR_EACH_HELD(sums, i) parts[i] = 0.0f, totals[i] = 0.0f;
#endif

  for (i32 k = 0; k < depth; k += stride) {
    const i32 count = metal::min(stride, depth - k);
#if SCALED
    // These loads come before the barrier, to overlap other SIMD groups' work on the previous
    // block.
    const FrVector<f32, kRun> codes = load_run<W_FORMAT, kRun>(data, start + k);
    const f32 scale = load_scale<W_FORMAT>(scales, start + k);
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    FR_UNROLL for (int e = 0; e < kRun; ++e) decoded[mine + e] = codes.at[e] * scale;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    WTile w_tile(decoded, Extents(i32(kBlock), TILE));
#else
    WTile w_tile(w + (left * depth + k), Extents(count, columns - left), strides);
#endif
    XTile x_tile(x + (top * depth + k), Extents(count, rows - top), strides);
    product.run(x_tile, w_tile, sums);
#if SHORT_SUMS
    FOR_EACH_HELD(sums, i) parts[i] += sums[i], sums[i] = 0.0f;
    if ((k + kBlock) % (kCarried * kBlock)) continue;
    FOR_EACH_HELD(sums, i) {
      f32 total = totals[i];
      parts[i] = carry(total, parts[i]);
      totals[i] = total;
    }
#endif
  }
#if SHORT_SUMS
  FOR_EACH_HELD(sums, i) sums[i] = totals[i] + parts[i];
#endif

  FOR_EACH_HELD(sums, i) {
    const auto place = sums.get_multidimensional_index(i);
    const i32 row = top + place[1], column = left + place[0];
    if (row >= rows || column >= columns) continue;
    const i32 at = row * columns + column;
    out[at] = OUT_TYPE(ADDS ? sums[i] + f32(residual[at]) : sums[i]);
  }
}
