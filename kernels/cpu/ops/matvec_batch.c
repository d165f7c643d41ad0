// A few rows of activations times a weight matrix, which is read from memory once for all of them.
//
// A workgroup takes `share` consecutive rows of the weights (grid axis 0), and one batch of x (grid
// axis 1). The order of a row's sums does not depend on the other rows, nor on their number.
//
// Options: the types W, BIAS, RESIDUAL and OUT; BIASED, GATED and ADDS (a residual); the function
// ACTIVATION; and MAX_ROWS.

void ENTRY(const float* staged, const void* data, const void* scales, const void* up_data,
           const void* up_scales, const void* bias, const void* residual, void* out, int columns,
           int depth, int share, int height, int pitch, int live_rows, const FrGroup* group) {
  const long top = (long)group->id[1] * height, begin = (long)group->id[0] * share;
  const long live = least(live_rows - top, height);
  if (live <= 0) return;
  const void* const batch = staged + (long)group->id[1] * pitch;
  const Matrix matrices[] = {{data, scales, columns, depth}, {up_data, up_scales, columns, depth}};
  for (long first = begin; first < least(begin + share, columns); first += STRIP) {
    Floats dots[1 + GATED][MAX_ROWS][STRIP / LANES];
    for (int m = 0; m <= GATED; ++m) dot_strip(dots[m], batch, height, live, &matrices[m], first);
    for (long r = 0; r < live; ++r) {
      for (long v = 0, column = first; v < STRIP / LANES && column < columns;
           ++v, column += LANES) {
        finish(dots[0][r][v], dots[GATED][r][v], bias, residual, out, (top + r) * columns, column,
               columns - column);
      }
    }
  }
}
