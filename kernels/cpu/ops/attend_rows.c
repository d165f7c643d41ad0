// Prefill attention, for many rows of queries. The queries that share a KV head are numbered by row
// and then by head, and a workgroup takes QUERIES of them. Each lane is a query, so the softmax
// needs no reduction across lanes, and both matrix products broadcast elements of the cache.
//
// Options: the types Q, CACHE and OUT; DIM, the head's length; and QUERIES, a multiple of 48 (WIDE
// vectors of the widest kind).

// A register tile: the sums of TALL rows, each WIDE vectors wide.
#define TALL 4
#define WIDE 3
#define ACROSS (QUERIES / LANES)
#define KEYS 64                                   // positions in one step of the softmax
#define SPAN ((DIM + LANES - 1) / LANES * LANES)  // a head, padded to whole vectors

typedef Floats Row[ACROSS];  // a value for each query

// The online softmax of a workgroup's queries. `top` is the running maximum, `total` the sum of the
// weights, and `sums` the weighted values. `queries` and `sums` have a Row for each element of a
// head.
typedef struct {
  Row queries[SPAN], sums[SPAN], top, total;
  Row carried[SPAN], carried_top, carried_total;  // the state as of the last carry_tile
  Ints last[ACROSS];                              // the last position that each query may see
} Tile;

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

// Copies `count` positions to `strip` as f32, and repeats the last up to a multiple of TALL.
INLINE void unpack(float* strip, const void* cache, long start, long count) {
  for (long i = 0; i < (count + TALL - 1) / TALL * TALL; ++i) {
    for (int d = 0; d < SPAN; d += LANES) {
      const long at = start + least(i, count - 1) * DIM + d;
      AT(Floats, strip + i * SPAN + d) = load_some(cache, at, CACHE, DIM - d);
    }
  }
}

// Applies the causal mask to the scores of `count` positions, and turns them into weights. `decay`
// gets the factor that rescales earlier sums to the new maximum.
INLINE void weigh(Tile* tile, Row* scores, Row decay, long first, long count) {
  for (int v = 0; v < ACROSS; ++v) {
    Floats top = tile->top[v], total = splat(0);
    for (long i = 0; i < count; ++i) {
      const Ints seen = tile->last[v] >= (int)(first + i);
      scores[i][v] = (Floats)pick(seen, (Words)scores[i][v], (Words)splat(-__builtin_inff()));
      top = larger(scores[i][v], top);
    }
    for (long i = 0; i < count; ++i) total += scores[i][v] = exp_of_negative(scores[i][v] - top);
    decay[v] = exp_of_negative(tile->top[v] - top);
    tile->top[v] = top;
    tile->total[v] = multiply_add(tile->total[v], decay[v], total);
  }
}

INLINE int all_finite(const float* strip, long begin, long end) {
  Words special = {0};
  for (long i = begin * SPAN; i < end * SPAN; i += LANES) {
    special |= (Words)(AT(Floats, strip + i) - AT(Floats, strip + i));  // 0, or else NaN
  }
  const Floats sum = sum_lanes((Floats)special);
  return sum[0] == 0;
}

// Adds the weighted values of the strip's positions from `begin` to `end`, but only to the queries
// that may see each position.
static __attribute__((noinline)) void add_where_seen(Tile* tile, const Row* weights,
                                                     const float* strip, long first, long begin,
                                                     long end) {
  for (long i = begin; i < end; ++i) {
    for (int v = 0; v < ACROSS; ++v) {
      const Words seen = (Words)(tile->last[v] >= (int)(first + i));
      for (int d = 0; d < DIM; ++d) {
        tile->sums[d][v] += (Floats)((Words)(weights[i][v] * strip[i * SPAN + d]) & seen);
      }
    }
  }
}

// Adds `count` positions from `first` on to the softmax. `start` is the index of their first
// element in the cache.
static __attribute__((noinline)) void absorb(Tile* tile, const void* keys, const void* values,
                                             long start, long first, long count) {
  float strip[KEYS * SPAN] __attribute__((aligned(64)));
  Row scores[KEYS], decay;
  unpack(strip, keys, start, count);
  multiply(scores, 0, count, strip, SPAN, 1, tile->queries, DIM);
  weigh(tile, scores, decay, first, count);
  unpack(strip, values, start, count);
  // A masked position has the weight 0, but 0 times NaN or infinity is NaN. If a position that is
  // masked for some query has such a value, those positions take the slow path.
  const long seen_by_all =
      tile->last[0][0] < first ? 0 : least(tile->last[0][0] + 1 - first, count);
  const long plain = all_finite(strip, seen_by_all, count) ? count : seen_by_all;
  multiply(tile->sums, decay, DIM, strip, 1, SPAN, scores, plain);
  if (plain < count) add_where_seen(tile, scores, strip, first, plain, count);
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

void ENTRY(const void* q, const void* keys, const void* values, void* out, int position,
           float scale, int capacity, int sharing, int rows, const FrGroup* group) {
  const long kv_head = group->id[0], heads = (long)group->count[0] * sharing;
  // Late queries see more positions than early ones. Workgroups alternate between the two ends, so
  // that any range of workgroups has about the same work.
  const long pair = group->id[1] / 2;
  const long begin = (group->id[1] % 2 ? pair : group->count[1] - 1 - pair) * QUERIES;
  const long count = least(QUERIES, (long)rows * sharing - begin);
  const long first_row = position < 0 ? 0 : least(position, capacity - rows);

  Tile tile;
  long starts[QUERIES];  // each query's first element, in q and in out
  for (int i = 0; i < QUERIES; ++i) {
    const long query = begin + least(i, count - 1), row = query / sharing;
    starts[i] = (row * heads + kv_head * sharing + query % sharing) * DIM;
    tile.last[i / LANES][i % LANES] = first_row + row;
  }
  Words square[LANES];
  for (int v = 0; v < ACROSS; ++v) {
    tile.top[v] = tile.carried_top[v] = splat(LOWEST);
    tile.total[v] = tile.carried_total[v] = splat(0);
    for (int d = 0; d < SPAN; d += LANES) {
      for (int i = 0; i < LANES; ++i) {
        square[i] = (Words)(load_some(q, starts[v * LANES + i] + d, Q, DIM - d) * scale);
      }
      transpose(square);
      for (int i = 0; i < LANES; ++i) {
        tile.queries[d + i][v] = (Floats)square[i];
        tile.sums[d + i][v] = tile.carried[d + i][v] = splat(0);
      }
    }
  }

  const long end = tile.last[ACROSS - 1][LANES - 1] + 1L;
  for (long first = 0; first < end; first += KEYS) {
    absorb(&tile, keys, values, (kv_head * capacity + first) * DIM, first,
           least(KEYS, end - first));
    if ((first + KEYS) % (RUN * KEYS) == 0 || first + KEYS >= end) carry_tile(&tile);
  }

  for (int v = 0; v * LANES < count; ++v) {
    for (int d = 0; d < SPAN; d += LANES) {
      for (int i = 0; i < LANES; ++i) {
        square[i] = (Words)(tile.carried[d + i][v] / tile.carried_total[v]);
      }
      transpose(square);
      for (int i = 0; i < least(LANES, count - v * LANES); ++i) {
        store_some(out, starts[v * LANES + i] + d, OUT, (Floats)square[i], DIM - d);
      }
    }
  }
}
