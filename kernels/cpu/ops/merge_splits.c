// Combines the partials that attend.c wrote. A workgroup takes one row (grid axis 0) of one batch
// entry.
//
// Options: the type OUT; DIM, the head's length; and HAS_SEQUENCES, to take only the lone rows.

#define SPAN ((DIM + LANES - 1) / LANES)  // vectors in a head
#define PITCH (DIM + 2)

void ENTRY(const float* partials, const int* sequences, void* out, int live_rows, int heads,
           int splits, const FrGroup* group) {
  const long row = group->id[0], first = ((long)group->id[1] * group->count[0] + row) * heads;
  if (row >= live_rows || (HAS_SEQUENCES && !is_lone(sequences, row, live_rows))) return;
  // Other cores wrote these lines, and the loop below would wait for one after another.
  for (long i = first * splits * PITCH; i < (first + heads) * splits * PITCH; i += 16) {
    __builtin_prefetch(partials + i);
  }
  for (long query = first; query < first + heads; ++query) {
    const float *const begin = partials + query * splits * PITCH, *const end =
                                                                      begin + splits * PITCH;
    Floats top = splat(LOWEST), total = {0}, sums[SPAN] = {0};
    for (const float* split = begin; split < end; split += PITCH)
      top = larger(splat(split[DIM]), top);
    for (const float* split = begin; split < end; split += PITCH) {
      const Floats factor = exp_of_negative(split[DIM] - top);
      total = multiply_add(factor, splat(split[DIM + 1]), total);
      UNROLL for (int v = 0; v < SPAN; ++v) {
        sums[v] = multiply_add(factor, load_some(split, v * LANES, F32, DIM - v * LANES), sums[v]);
      }
    }
    UNROLL for (int v = 0; v < SPAN; ++v) {
      store_some(out, query * DIM + v * LANES, OUT, sums[v] / total, DIM - v * LANES);
    }
  }
}
