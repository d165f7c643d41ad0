// An exact product of i8 matrices, scaled as it is stored.

kernel void ENTRY(device i8* a [[buffer(0)]],
                  device i8* b [[buffer(1)]],
                  device const f32* a_scale [[buffer(2)]],
                  device const f32* b_scale [[buffer(3)]],
                  device OUT_TYPE* out [[buffer(4)]],
                  constant i32& rows [[buffer(5)]],
                  constant i32& columns [[buffer(6)]],
                  constant i32& depth [[buffer(7)]],
                  uint2 group [[threadgroup_position_in_grid]]) {
  const i32 top = i32(group.x) * TILE, left = i32(group.y) * TILE;
  Matrix<device i8> as(a, Extents(depth, rows)), bs(b, Extents(depth, columns));
  auto a_tile = as.slice(0, top);
  auto b_tile = bs.slice(0, left);

  constexpr auto descriptor = TILE_PRODUCT(kWholeDepth);
  matmul2d<descriptor, Scope> product;
  auto sums = product.get_destination_cooperative_tensor<decltype(a_tile), decltype(b_tile), i32>();
  FOR_EACH_HELD(sums, i) sums[i] = 0;
  product.run(a_tile, b_tile, sums);

  FOR_EACH_HELD(sums, i) {
    const auto place = sums.get_multidimensional_index(i);
    const i32 row = top + place[1], column = left + place[0];
    if (row >= rows || column >= columns) continue;
    const f32 scale = a_scale[row * A_STEP] * b_scale[column * B_STEP];
    out[row * columns + column] = OUT_TYPE(f32(sums[i]) * scale);
  }
}
