// Decode attention, for one row of queries. A workgroup takes one split of one KV head's positions,
// and reads that split once for all the `sharing` query heads that use the KV head. With several
// splits it writes partials, in the format that AttentionProblem in ops/_problems.py gives.
//
// Options: the types Q, CACHE and OUT; DIM, the head's length; and MAX_SHARING.

#define SPAN ((DIM + LANES - 1) / LANES)  // vectors in a head
#define AHEAD (2 * LANES)                 // the prefetch distance, in positions

// The online softmax of one query head. `top` is the running maximum, the same in all lanes. `sums`
// are the weighted values, and the lanes of `total` add up to the sum of the weights.
typedef struct {
  Floats query[SPAN], sums[SPAN], top, total;
  Floats carried[SPAN], carried_top, carried_total;  // the state as of the last carry_head
} Head;

INLINE Floats load_part(const void* array, long start, int part, int type) {
  return load_some(array, start + part * LANES, type, DIM - part * LANES);
}

INLINE void prefetch_position(const void* array, long start) {
  const char* p = (const char*)array + (start + AHEAD * DIM) * size_of(CACHE);
  UNROLL for (int line = 0; line < DIM * size_of(CACHE); line += 64) __builtin_prefetch(p + line);
}

// Adds `count` positions, at most LANES, to the head's softmax. `start` is the index of their first
// element in the cache.
INLINE void absorb(Head* head, const void* keys, const void* values, long start, long count,
                   int prefetches) {
  Floats dots[LANES];
  Ints lanes;
  UNROLL for (int i = 0; i < LANES; ++i) {
    const long at = start + least(i, count - 1) * DIM;
    if (prefetches) prefetch_position(keys, at);
    lanes[i] = i;
    dots[i] = head->query[0] * load_part(keys, at, 0, CACHE);
    for (int p = 1; p < SPAN; ++p) {
      dots[i] = multiply_add(head->query[p], load_part(keys, at, p, CACHE), dots[i]);
    }
  }
  const Floats scores = sum_each(dots), top = larger(head->top, largest_lane(scores));
  const Floats decay = exp_of_negative(head->top - top);
  const Floats weights =
      (Floats)((Words)exp_of_negative(scores - top) & (Words)(lanes < (int)count));
  head->top = top;
  head->total = multiply_add(head->total, decay, weights);

  Floats sums[SPAN];
  UNROLL for (int p = 0; p < SPAN; ++p) sums[p] = splat(0);
  for (long i = 0; i < count; ++i) {
    if (prefetches) prefetch_position(values, start + i * DIM);
    UNROLL for (int p = 0; p < SPAN; ++p) {
      const Floats value = load_part(values, start + i * DIM, p, CACHE);
      sums[p] = multiply_add(splat(weights[i]), value, sums[p]);
    }
  }
  UNROLL for (int p = 0; p < SPAN; ++p) head->sums[p] = multiply_add(head->sums[p], decay, sums[p]);
}

// Rescales the compensated totals to the current maximum, and moves the recent sums into them.
INLINE void carry_head(Head* head) {
  const Floats decay = exp_of_negative(head->carried_top - head->top);
  head->carried_top = head->top;
  head->carried_total *= decay;
  carry(&head->carried_total, &head->total);
  for (int p = 0; p < SPAN; ++p) {
    head->carried[p] *= decay;
    carry(&head->carried[p], &head->sums[p]);
  }
}

void ENTRY(const void* q, const void* keys, const void* values, void* out, int position,
           float scale, int capacity, int sharing, const FrGroup* group) {
  const long kv_head = group->id[0], split = group->id[1], splits = group->count[1];
  const long length = position < 0 ? 1 : least(position + 1L, capacity);
  const long begin = length * split / splits, end = length * (split + 1) / splits;

  Head heads[MAX_SHARING];
  for (long h = 0; h < sharing; ++h) {
    heads[h] = (Head){.top = splat(LOWEST), .carried_top = splat(LOWEST)};
    for (int p = 0; p < SPAN; ++p) {
      heads[h].query[p] = load_part(q, (kv_head * sharing + h) * DIM, p, Q) * scale;
    }
  }
  for (long first = begin; first < end; first += LANES) {
    const long start = (kv_head * capacity + first) * DIM, count = least(end - first, LANES);
    for (long h = 0; h < sharing; ++h) {
      absorb(&heads[h], keys, values, start, count, h == 0 && first + AHEAD < end);
      if ((first - begin + LANES) % (RUN * LANES) == 0 || first + LANES >= end)
        carry_head(&heads[h]);
    }
  }
  for (long h = 0; h < sharing; ++h) {
    const Floats total = sum_lanes(heads[h].carried_total);
    const long at = ((kv_head * sharing + h) * splits + split) * (splits > 1 ? DIM + 2 : DIM);
    for (int p = 0; p < SPAN; ++p) {
      const Floats result = splits > 1 ? heads[h].carried[p] : heads[h].carried[p] / total;
      store_some(out, at + p * LANES, OUT, result, DIM - p * LANES);
    }
    if (splits > 1) {
      ((float*)out)[at + DIM] = heads[h].top[0];
      ((float*)out)[at + DIM + 1] = total[0];
    }
  }
}
