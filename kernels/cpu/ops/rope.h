// What attend.c adds for ops.rope_attention, if ROTATES. `q` is then the joint projection, and no
// two rows are of one sequence.
//
// Options: NORMED, and the type NORM.

#define HALF (DIM / 2)

// The index of the first element of one of a row's heads. The keys follow the queries.
INLINE long projected(const Problem* p, long row, long head) {
  return (row * p->kv_heads * (p->sharing + 2) + head) * DIM;
}

// Writes a head of the projection to `out`, after its norm and its rotation.
INLINE void rotate_head(void* out, int type, const Problem* p, long row, long head,
                        const void* norm) {
  const long start = projected(p, row, head);
  const long angles = clamp_below(position_of(p, row), p->angle_rows) * HALF;
  Floats squares = {0};
  for (long i = 0; NORMED && i < DIM; i += LANES) {
    const Floats x = load_some(p->q, start + i, Q, DIM - i);
    squares = multiply_add(x, x, squares);
  }
  const float scale = NORMED ? 1 / __builtin_sqrtf(sum_lanes(squares)[0] / DIM + p->eps) : 1;
  for (long i = 0; i < HALF; i += LANES) {
    const long count = HALF % LANES ? HALF - i : LANES;
    Floats pair[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      pair[half] = load_some(p->q, start + half * HALF + i, Q, count);
      if (NORMED) pair[half] = pair[half] * scale * load_some(norm, half * HALF + i, NORM, count);
    }
    const Floats cos = load_some(p->cos, angles + i, F32, count);
    const Floats sin = load_some(p->sin, angles + i, F32, count);
    store_some(out, i, type, pair[0] * cos - pair[1] * sin, count);
    store_some(out, HALF + i, type, pair[1] * cos + pair[0] * sin, count);
  }
}

// A clamped place may belong to another sequence, so nothing is stored there.
INLINE int has_place(const Problem* p, long row) {
  const long position = position_of(p, row);
  if (position != last_seen(p, row) || position >= p->angle_rows) return 0;
  if (!PAGED) return 1;
  return row < p->table_rows && is_page(p, page_of(p, row, position / p->page_size));
}

INLINE void store_key_and_value(const Problem* p, long row, long kv_head) {
  if (!has_place(p, row)) return;
  const long key = (long)p->kv_heads * p->sharing + kv_head;
  long offset;
  locate(&offset, 1, p, row, kv_head, last_seen(p, row), 1);
  rotate_head(p->keys + offset, CACHE, p, row, key, p->k_norm);
  for (long i = 0; i < DIM; i += LANES) {
    const Floats value = load_some(p->q, projected(p, row, key + p->kv_heads) + i, Q, DIM - i);
    store_some(p->values + offset, i, CACHE, value, DIM - i);
  }
}
