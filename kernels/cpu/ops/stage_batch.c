// Converts x for matvec_batch.c, after the RMS norm if NORMED. A workgroup takes one row (grid axis
// 0), or one of its pieces of `piece` elements.
//
// Options: the types X, W and NORM; NORMED; and MAX_ROWS.

INLINE float sum_squares(const void* x, long depth) {
  Floats total = {0}, part = {0};
  for (long k = 0; k < depth; k += LANES) {
    const Floats value = load_some(x, k, X, depth - k);
    part = multiply_add(value, value, part);
    if ((k + LANES) % (RUN * LANES) == 0) carry(&total, &part);
  }
  return sum_lanes(total + part)[0];
}

void ENTRY(const void* x, const void* norm, float* staged, int depth, int piece, float eps,
           int height, int pitch, int live_rows, const FrGroup* group) {
  const long row = group->id[0];
  if (row >= live_rows) return;
  const long batch = row / height, top = batch * height, live = least(live_rows - top, height);
  x = (const char*)x + row * depth * size_of(X);
  const long begin = (long)group->id[1] * piece, end = least(begin + piece, depth);
  // Other cores have just written these lines, and the loop below would wait for one at a time.
  for (long at = begin * size_of(X); at < end * size_of(X); at += 64) {
    __builtin_prefetch((const char*)x + at);
  }
  const float scale = NORMED ? inverse_rms(sum_squares(x, depth), x, depth, eps) : 1;
  for (long k = begin; k < end; k += BLOCK) {
    Floats parts[PARTS];
    UNROLL for (int i = 0; i < PARTS; ++i) {
      const long at = k + i * LANES;
      parts[i] = load_some(x, at, X, depth - at);
      if (NORMED) parts[i] = parts[i] * scale * load_some(norm, at, NORM, depth - at);
    }
    stage_block(staged + batch * pitch, height, live, row - top, k, depth, parts);
  }
}
