// Many rows of x times the weights. Dense weights go to matmul2d as they are. Quantized ones are
// decoded into threadgroup memory, a block of each row at a time.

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

#if SCALED
  enum : int { kDecoded = TILE * kBlock, kRun = kDecoded / (32 * SIMD_GROUPS) };
  threadgroup f32 decoded[kDecoded];
  const metal::array<i32, 2> x_strides{1, depth};
  Matrix<device X_TYPE> x_tile(x + top * depth, Extents(i32(kBlock), rows - top), x_strides);
  Matrix<threadgroup f32> w_tile(decoded, Extents(i32(kBlock), TILE));
  constexpr auto descriptor = TILE_PRODUCT(kBlock);
#else
  Matrix<device X_TYPE> xs(x, Extents(depth, rows));
  Matrix<device W_TYPE> ws(reinterpret_cast<device W_TYPE*>(data), Extents(depth, columns));
  auto x_tile = xs.slice(0, top);
  auto w_tile = ws.slice(0, left);
  constexpr auto descriptor = TILE_PRODUCT(kWholeDepth);
#endif
  matmul2d<descriptor, Scope> product;
  auto sums = product.get_destination_cooperative_tensor<decltype(x_tile), decltype(w_tile), f32>();
  FOR_EACH_HELD(sums, i) sums[i] = 0.0f;

#if SCALED
  const i32 mine = i32(self) * kRun;
  const i32 start = metal::min(left + mine / kBlock, columns - 1) * depth + mine % kBlock;
  for (i32 k = 0; k < depth; k += kBlock) {
    // Loaded before the barrier, while other SIMD groups still multiply the last tile.
    const FrVector<f32, kRun> codes = load_run<W_FORMAT, kRun>(data, start + k);
    const f32 scale = load_scale<W_FORMAT>(scales, start + k);
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    FR_UNROLL for (int e = 0; e < kRun; ++e) decoded[mine + e] = codes.at[e] * scale;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    decltype(x_tile) x_block(x + (top * depth + k), Extents(i32(kBlock), rows - top), x_strides);
    product.run(x_block, w_tile, sums);
  }
#else
  product.run(x_tile, w_tile, sums);
#endif

  FOR_EACH_HELD(sums, i) {
    const auto place = sums.get_multidimensional_index(i);
    const i32 row = top + place[1], column = left + place[0];
    if (row >= rows || column >= columns) continue;
    const i32 at = row * columns + column;
    out[at] = OUT_TYPE(ADDS ? sums[i] + f32(residual[at]) : sums[i]);
  }
}
