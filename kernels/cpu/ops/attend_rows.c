// Prefill attention, for many rows of queries. The queries that share a KV head are numbered by row
// and then by head, and a task is QUERIES of them. Each lane is a query, so the softmax needs no
// reduction across lanes, and both matrix products broadcast elements of the cache. With
// HAS_SEQUENCES it leaves the lone rows to attend.c.
//
// Options: those of attention.h; and QUERIES, a multiple of 48 (WIDE vectors of the widest kind).

// A register tile: the sums of TALL rows, each WIDE vectors wide.
#define TALL 4
#define WIDE 3
#define ACROSS (QUERIES / LANES)
#define KEYS 64                                   // positions in one step of the softmax
#define SPAN ((DIM + LANES - 1) / LANES * LANES)  // a head, padded to whole vectors

typedef Floats Row[ACROSS];  // a value for each query

// The online softmax of a task's queries. `top` is the running maximum, `total` the sum of the
// weights, and `sums` the weighted values. `queries` and `sums` have a Row for each element of a
// head.
typedef struct {
  Row queries[SPAN], sums[SPAN], top, total;
  Row carried[SPAN], carried_top, carried_total;  // the state as of the last carry_tile
  Ints first[ACROSS], last[ACROSS];               // the positions that each query may see
  long latest_first, earliest_last;               // and those that all of them may see
} Tile;

INLINE Ints sees(const Tile* tile, int v, long position) {
  return (tile->first[v] <= (int)position) & (tile->last[v] >= (int)position);
}

// For each row r, out[r] = out[r] * kept + the sum over k of a[r * down + k * along] * b[k]. If
// `kept` is null, `out` is only written.
INLINE void multiply(Row* out, const Floats* kept, long rows, const float* a, long down, long along,
                     const Row* b, long depth) {
  for (int v = 0; v < ACROSS; v += WIDE) {
    for (long top = 0; top < rows; top += TALL) {
      Floats sums[TALL][WIDE];
      UNROLL for (int r = 0; r < TALL; ++r) {
        UNROLL for (int c = 0; c < WIDE; ++c) sums[r][c] = splat(0);
      }
      for (long k = 0; k < depth; ++k) {
        UNROLL for (int r = 0; r < TALL; ++r) {
          const Floats element = splat(a[(top + r) * down + k * along]);
          UNROLL for (int c = 0; c < WIDE; ++c) {
            sums[r][c] = multiply_add(element, b[k][v + c], sums[r][c]);
          }
        }
      }
      UNROLL for (int r = 0; r < TALL; ++r) {
        UNROLL for (int c = 0; c < WIDE; ++c) {
          Floats* const sum = &out[top + r][v + c];
          *sum = kept ? multiply_add(*sum, kept[v + c], sums[r][c]) : sums[r][c];
        }
      }
    }
  }
}

// Copies `count` positions to `strip` as f32, and more up to a multiple of TALL.
INLINE void unpack(float* strip, const char* cache, const long* offsets, long count) {
  for (long i = 0; i < (count + TALL - 1) / TALL * TALL; ++i) {
    for (int d = 0; d < SPAN; d += LANES) {
      AT(Floats, strip + i * SPAN + d) = load_some(cache + offsets[i], d, CACHE, DIM - d);
    }
  }
}

// Gives a score of -inf to each of `count` positions from `first` on that a query may not see.
INLINE void hide(const Tile* tile, Row* scores, long first, long count) {
  for (int v = 0; v < ACROSS; ++v) {
    for (long i = 0; i < count; ++i) {
      const Words hidden = (Words)splat(-__builtin_inff());
      scores[i][v] = (Floats)pick(sees(tile, v, first + i), (Words)scores[i][v], hidden);
    }
  }
}

// Turns the scores of `count` positions into weights. `decay` gets the factor that rescales earlier
// sums to the new maximum.
INLINE void weigh(Tile* tile, Row* scores, Row decay, long count) {
  for (int v = 0; v < ACROSS; ++v) {
    Floats top = tile->top[v], total = splat(0);
    for (long i = 0; i < count; ++i) top = larger(scores[i][v], top);
    for (long i = 0; i < count; ++i) total += scores[i][v] = exp_of_negative(scores[i][v] - top);
    decay[v] = exp_of_negative(tile->top[v] - top);
    tile->top[v] = top;
    tile->total[v] = multiply_add(tile->total[v], decay[v], total);
  }
}

INLINE int all_finite(const float* strip, long count) {
  Words special = {0};
  for (long i = 0; i < count * SPAN; i += LANES) {
    special |= (Words)(AT(Floats, strip + i) - AT(Floats, strip + i));  // 0, or else NaN
  }
  const Floats sum = sum_lanes((Floats)special);
  return sum[0] == 0;
}

// Adds the weighted values of the strip's positions, but only to the queries that may see each.
OUTLINE void add_where_seen(Tile* tile, const Row* weights, const float* strip, long first,
                            long count) {
  for (long i = 0; i < count; ++i) {
    for (int v = 0; v < ACROSS; ++v) {
      const Words seen = (Words)sees(tile, v, first + i);
      for (int d = 0; d < DIM; ++d) {
        tile->sums[d][v] += (Floats)((Words)(weights[i][v] * strip[i * SPAN + d]) & seen);
      }
    }
  }
}

// Adds `count` positions from `first` on to the softmax.
OUTLINE void absorb(Tile* tile, const Problem* p, const long* offsets, long first, long count) {
  float strip[KEYS * SPAN] __attribute__((aligned(64)));
  Row scores[KEYS], decay;
  const int hides_some = first < tile->latest_first || first + count - 1 > tile->earliest_last;
  unpack(strip, p->keys, offsets, count);
  multiply(scores, 0, count, strip, SPAN, 1, tile->queries, DIM);
  if (hides_some) hide(tile, scores, first, count);
  weigh(tile, scores, decay, count);
  unpack(strip, p->values, offsets, count);
  // A hidden position has the weight 0, but 0 times NaN or infinity is NaN.
  const int is_plain = !hides_some || all_finite(strip, count);
  multiply(tile->sums, decay, DIM, strip, 1, SPAN, scores, is_plain ? count : 0);
  if (!is_plain) add_where_seen(tile, scores, strip, first, count);
}

// Rescales the compensated totals to the current maximum, and moves the recent sums into them.
INLINE void carry_tile(Tile* tile) {
  for (int v = 0; v < ACROSS; ++v) {
    const Floats decay = exp_of_negative(tile->carried_top[v] - tile->top[v]);
    tile->carried_top[v] = tile->top[v];
    tile->carried_total[v] *= decay;
    carry(&tile->carried_total[v], &tile->total[v]);
    for (int d = 0; d < DIM; ++d) {
      tile->carried[d][v] *= decay;
      carry(&tile->carried[d][v], &tile->sums[d][v]);
    }
  }
}

// Computes `count` queries of one sequence, at most QUERIES, from `begin` on.
OUTLINE void attend_queries(const Problem* p, long kv_head, long begin, long count) {
  Tile tile;
  long starts[QUERIES];  // each query's first element, in q and in out
  long earliest_last = __INT_MAX__, end = 0;
  for (int i = 0; i < QUERIES; ++i) {
    const unsigned query = begin + least(i, count - 1);
    const long row = query / p->sharing, last = last_seen(p, row);
    starts[i] = ((row * p->kv_heads + kv_head) * p->sharing + query % p->sharing) * DIM;
    tile.first[i / LANES][i % LANES] = first_seen(p, last);
    tile.last[i / LANES][i % LANES] = last;
    earliest_last = least(earliest_last, last), end = last < end ? end : last + 1;
  }
  tile.earliest_last = earliest_last, tile.latest_first = first_seen(p, end - 1);
  Words square[LANES];
  for (int v = 0; v < ACROSS; ++v) {
    tile.top[v] = tile.carried_top[v] = splat(LOWEST);
    tile.total[v] = tile.carried_total[v] = splat(0);
    for (int d = 0; d < SPAN; d += LANES) {
      for (int i = 0; i < LANES; ++i) {
        square[i] = (Words)(load_some(p->q, starts[v * LANES + i] + d, Q, DIM - d) * p->scale);
      }
      transpose(square);
      for (int i = 0; i < LANES; ++i) {
        tile.queries[d + i][v] = (Floats)square[i];
        tile.sums[d + i][v] = tile.carried[d + i][v] = splat(0);
      }
    }
  }

  for (long done = 1, first = first_seen(p, earliest_last); first < end; ++done, first += KEYS) {
    long offsets[KEYS];
    locate(offsets, KEYS, p, begin / p->sharing, kv_head, first, least(KEYS, end - first));
    absorb(&tile, p, offsets, first, least(KEYS, end - first));
    if (done % RUN == 0 || first + KEYS >= end) carry_tile(&tile);
  }

  for (int v = 0; v * LANES < count; ++v) {
    for (int d = 0; d < SPAN; d += LANES) {
      for (int i = 0; i < LANES; ++i) {
        square[i] = (Words)(tile.carried[d + i][v] / tile.carried_total[v]);
      }
      transpose(square);
      for (int i = 0; i < least(LANES, count - v * LANES); ++i) {
        store_some(p->out, starts[v * LANES + i] + d, OUT, (Floats)square[i], DIM - d);
      }
    }
  }
}

INLINE long count_tasks(const Problem* p) {
  return ((long)p->live * p->sharing + QUERIES - 1) / QUERIES * p->kv_heads;
}

INLINE void run_task(const Problem* p, long task) {
  // Late queries see more positions than early ones. Tasks alternate between the two ends, so that
  // any range of tasks has about the same work.
  const long turn = task / p->kv_heads, turns = count_tasks(p) / p->kv_heads;
  long begin = (turn % 2 ? turn / 2 : turns - 1 - turn / 2) * QUERIES;
  const long end = least(begin + QUERIES, (long)p->live * p->sharing);
  while (begin < end) {
    const long row = begin / p->sharing;
    long next = row + 1;  // the first row of another sequence
    while (next * p->sharing < end && (!HAS_SEQUENCES || p->sequences[next] == p->sequences[row])) {
      ++next;
    }
    const long count = least(next * p->sharing, end) - begin;
    if (!HAS_SEQUENCES || !is_lone(p->sequences, row, p->live))
      attend_queries(p, task % p->kv_heads, begin, count);
    begin += count;
  }
}
