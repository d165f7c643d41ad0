// Decode attention, for rows that each have keys of their own. A task is one split of the positions
// that one row sees in one KV head. The task reads that split once for all the `sharing` query
// heads that use the KV head, and converts each key and value once for TOGETHER of those heads.
// With several splits it writes partials. With HAS_SEQUENCES it takes only the lone rows.
//
// Options: those of attention.h and rope.h; ROTATES, TOGETHER and MAX_SHARING.

#define STEP 64                                      // positions in one step of the softmax
#define SPLIT_KEYS 128                               // the positions that repay one more split
#define CARRIED 8                                    // steps between calls of carry_head
#define PAIRS ((DIM + 2 * LANES - 1) / (2 * LANES))  // of vectors, in a head
#define SPAN (2 * PAIRS)
#define IS_WHOLE (DIM % (2 * LANES) == 0)
// A word of two bf16s becomes two f32s by a shift and a mask. So such a pair of vectors has the
// even elements and then the odd ones, and the queries and the sums have the same order.
#define IS_DEALT (CACHE == BF16 && IS_WHOLE)
#define PAIR_BYTES (2 * LANES * size_of(CACHE))
// The pairs of a value in a register tile, which then has about the 8 sums that hide FMA's latency.
#define WIDE (TOGETHER == 1 && PAIRS % 4 == 0 ? 4 : TOGETHER <= 2 && PAIRS % 2 == 0 ? 2 : 1)
#define PASSES (PAIRS / WIDE)

// The online softmax of one query head. `top` is the running maximum, the same in all lanes. `sums`
// are the weighted values, and the lanes of `total` add up to the sum of the weights.
typedef struct {
  Floats query[SPAN], sums[SPAN], top, total;
  Floats carried[SPAN], carried_top, carried_total;  // the state as of the last carry_head
} Head;

// The positions of a step. While they are multiplied, those at `next` are prefetched, a line at a
// time, so that memory is never idle.
typedef struct {
  const long *offsets, *next;
  long count;
} Step;

INLINE void load_cached(Floats pair[2], const char* head, long index) {
  if (IS_DEALT) {
    const Words words = AT(Words, head + index * PAIR_BYTES);
    pair[0] = (Floats)(words << 16), pair[1] = (Floats)(words & 0xffff0000);
    return;
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    const long at = (2 * index + i) * LANES;
    pair[i] = load_some(head, at, CACHE, IS_WHOLE ? LANES : DIM - at);
  }
}

INLINE void prefetch_bytes(const char* address, int bytes) {
  UNROLL for (int line = 0; line < bytes; line += 64) __builtin_prefetch(address + line);
}

// The scores of LANES positions from the step's `first` on, as vector `first / LANES` of `scores`.
INLINE void score(Floats scores[][STEP / LANES], const Head* heads, const char* keys, Step step,
                  long first) {
  Floats dots[TOGETHER][LANES];
  for (int i = 0; i < LANES; i += 2) {
    Floats tile[TOGETHER][2] = {0};
    const char* const both[] = {keys + step.offsets[first + i], keys + step.offsets[first + i + 1]};
    UNROLL for (int k = 0; k < 2; ++k) prefetch_bytes(keys + step.next[first + i + k], HEAD_BYTES);
    _Pragma("GCC unroll 4") for (int index = 0; index < PAIRS; ++index) {
      Floats pairs[2][2];
      UNROLL for (int k = 0; k < 2; ++k) load_cached(pairs[k], both[k], index);
      UNROLL for (int half = 0; half < 2; ++half) {
        UNROLL for (int h = 0; h < TOGETHER; ++h) {
          const Floats query = heads[h].query[2 * index + half];
          UNROLL for (int k = 0; k < 2; ++k) accumulate(&tile[h][k], query, pairs[k][half]);
        }
      }
    }
    UNROLL for (int h = 0; h < TOGETHER; ++h) dots[h][i] = tile[h][0], dots[h][i + 1] = tile[h][1];
    __asm__("" : "+r"(heads));  // or a compiler loads all the queries once, and spills them
  }
  UNROLL for (int h = 0; h < TOGETHER; ++h) scores[h][first / LANES] = sum_each(dots[h]);
}

// Turns `count` scores into weights. Returns the factor that rescales earlier sums.
INLINE Floats weigh(Head* head, Floats scores[STEP / LANES], long count) {
  Floats top = head->top, total = {0};
  for (int v = 0; v * LANES < count; ++v) top = larger(scores[v], top);
  top = largest_lane(top);
  for (int v = 0; v * LANES < count; ++v) {
    const Ints exists = LANE_INDEX < (int)count - v * LANES;
    total += scores[v] = (Floats)((Words)exp_of_negative(scores[v] - top) & (Words)exists);
  }
  const Floats decay = exp_of_negative(head->top - top);
  head->top = top;
  head->total = multiply_add(head->total, decay, total);
  return decay;
}

// Adds the weighted values to the heads' sums, in WIDE pairs of vectors.
INLINE void mix(Head* heads, const Floats weights[][STEP / LANES], const Floats* decays,
                const char* values, Step step, unsigned long pass) {
  Floats tile[TOGETHER][2 * WIDE] = {0};
  for (unsigned long i = 0; i < step.count; ++i) {
    const unsigned long piece = pass * STEP + i;
    prefetch_bytes(values + step.next[piece / PASSES] + piece % PASSES * WIDE * PAIR_BYTES,
                   WIDE * PAIR_BYTES);
    UNROLL for (int c = 0; c < WIDE; ++c) {
      Floats pair[2];
      load_cached(pair, values + step.offsets[i], pass * WIDE + c);
      UNROLL for (int h = 0; h < TOGETHER; ++h) {
        const Floats weight = splat(((const float*)weights[h])[i]);
        UNROLL for (int half = 0; half < 2; ++half) {
          accumulate(&tile[h][2 * c + half], weight, pair[half]);
        }
      }
    }
  }
  UNROLL for (int h = 0; h < TOGETHER; ++h) {
    Floats* const sums = heads[h].sums + pass * 2 * WIDE;
    UNROLL for (int v = 0; v < 2 * WIDE; ++v) sums[v] =
        multiply_add(sums[v], decays[h], tile[h][v]);
  }
}

// Adds a step to the softmax of TOGETHER heads.
OUTLINE void absorb(Head* heads, const char* keys, const char* values, const Step* step) {
  Floats scores[TOGETHER][STEP / LANES], decays[TOGETHER];
  for (long first = 0; first < step->count; first += LANES)
    score(scores, heads, keys, *step, first);
  UNROLL for (int h = 0; h < TOGETHER; ++h) decays[h] = weigh(&heads[h], scores[h], step->count);
  for (int pass = 0; pass < PASSES; ++pass) mix(heads, scores, decays, values, *step, pass);
}

// Rescales the compensated totals to the current maximum, and moves the recent sums into them.
INLINE void carry_head(Head* head) {
  const Floats decay = exp_of_negative(head->carried_top - head->top);
  head->carried_top = head->top;
  head->carried_total *= decay;
  carry(&head->carried_total, &head->total);
  for (int v = 0; v < SPAN; ++v) {
    head->carried[v] *= decay;
    carry(&head->carried[v], &head->sums[v]);
  }
}

INLINE void start_head(Head* head, const Problem* p, long row, long number) {
  float rotated[DIM];
  if (ROTATES) rotate_head(rotated, F32, p, row, number, p->q_norm);
  const long start = (row * p->kv_heads * p->sharing + number) * DIM;
  head->top = head->carried_top = splat(LOWEST);
  head->total = head->carried_total = splat(0);
  for (int v = 0; v < SPAN; v += 2) {
    Floats pair[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      const long at = (v + i) * LANES;
      pair[i] = p->scale * (ROTATES ? load_some(rotated, at, F32, DIM - at)
                                    : load_some(p->q, start + at, Q, DIM - at));
      head->sums[v + i] = head->carried[v + i] = splat(0);
    }
    head->query[v] = IS_DEALT ? SHUFFLE(pair[0], pair[1], EVENS) : pair[0];
    head->query[v + 1] = IS_DEALT ? SHUFFLE(pair[0], pair[1], ODDS) : pair[1];
  }
}

INLINE void finish_head(const Head* head, const Problem* p, long query, long split) {
  const int is_split = p->splits > 1;
  const long start = is_split ? (query * p->splits + split) * (DIM + 2) : query * DIM;
  const Floats total = sum_lanes(head->carried_total);
  for (int v = 0; v < SPAN; v += 2) {
    Floats pair[] = {head->carried[v], head->carried[v + 1]};
    if (IS_DEALT) interleave(pair);
    UNROLL for (int i = 0; i < 2; ++i) {
      const long at = (v + i) * LANES;
      store_some(p->out, start + at, OUT, is_split ? pair[i] : pair[i] / total, DIM - at);
    }
  }
  if (is_split) {
    ((float*)p->out)[start + DIM] = head->top[0];
    ((float*)p->out)[start + DIM + 1] = total[0];
  }
}

INLINE void finish_empty_split(const Problem* p, long first_query, long split) {
  for (long query = first_query; query < first_query + p->sharing; ++query) {
    float* const partial = (float*)p->out + (query * p->splits + split) * (DIM + 2);
    __builtin_memset(partial, 0, (DIM + 2) * sizeof *partial);
    partial[DIM] = LOWEST;
  }
}

INLINE long count_tasks(const Problem* p) { return (long)p->live * p->kv_heads * p->splits; }

INLINE void run_task(const Problem* p, long task) {
  const long split = task % p->splits, pair = task / p->splits;
  const long row = pair / p->kv_heads, kv_head = pair % p->kv_heads, query = pair * p->sharing;
  if (HAS_SEQUENCES && !is_lone(p->sequences, row, p->live)) return;
  const long last = last_seen(p, row), earliest = first_seen(p, last), seen = last + 1 - earliest;
  // A short row leaves its later splits empty.
  const long used = least(p->splits, (seen + SPLIT_KEYS - 1) / SPLIT_KEYS);
  if (split >= used) return finish_empty_split(p, query, split);
  const long begin = earliest + seen * split / used, end = earliest + seen * (split + 1) / used;

  long offsets[2][STEP];
  locate(offsets[0], STEP, p, row, kv_head, begin, least(end - begin, STEP));
  for (long i = 0; i < least(end - begin, STEP); ++i) {
    prefetch_bytes(p->keys + offsets[0][i], HEAD_BYTES);
    prefetch_bytes(p->values + offsets[0][i], HEAD_BYTES);
  }
  if (ROTATES && end > last) store_key_and_value(p, row, kv_head);
  // The last head fills the last tile.
  Head heads[MAX_SHARING + TOGETHER - 1];
  const long filled = (p->sharing + TOGETHER - 1) / TOGETHER * TOGETHER;
  for (long h = 0; h < filled; ++h) {
    start_head(&heads[h], p, row, kv_head * p->sharing + least(h, p->sharing - 1));
  }

  for (long done = 0, first = begin; first < end; ++done, first += STEP) {
    const long after = end - first - STEP;
    const Step step = {offsets[done % 2], offsets[(done + (after > 0)) % 2],
                       least(end - first, STEP)};
    if (after > 0) {
      locate(offsets[(done + 1) % 2], STEP, p, row, kv_head, first + STEP, least(after, STEP));
    }
    for (long h = 0; h < filled; h += TOGETHER) absorb(&heads[h], p->keys, p->values, &step);
    if ((done + 1) % CARRIED && after > 0) continue;
    for (long h = 0; h < p->sharing; ++h) carry_head(&heads[h]);
  }
  for (long h = 0; h < p->sharing; ++h) finish_head(&heads[h], p, query + h, split);
}
