// The products of matvec_batch.c in f32, for weights of any format.
//
// Vectors lie along K, as they do in memory, so nothing is transposed. A register tile holds a
// vector of partial sums for each of 2 or 3 rows of x and WIDE rows of weights. Those rows are
// taken one run of K at a time. A run's first tile decodes the weights into L1 as it multiplies,
// and the other tiles read that copy. Every tile makes its share of the prefetches, so that memory
// is busy all the time.

#define AHEAD 8192  // bytes that the prefetches lead by, beyond WIDE rows
#define STRIP 16
#define FEW 6  // rows of x in the tile of add_few_rows
#ifdef __aarch64__
#define WIDE 8  // four FMA units need 16 independent sums
#else
#define WIDE 4  // AVX-512 has the registers for 8, but was slower with them
#endif
#define RUN_LENGTH (RUN * LANES)  // elements, of which each lane sums RUN
#define RUN_BYTES (W == INT4 ? RUN_LENGTH / 2 : RUN_LENGTH * size_of(W))  // in one row of weights
#define PAIR_BYTES (WIDE * RUN_BYTES * 2 / RUN)  // of weights, in one call of add_pair
#define CARRIED 8                                // runs between calls of `carry`

// The vectors that one row of x has in the run at `k`.
INLINE long run_vectors(long k, long depth) {
  return least(RUN, (depth - k + BLOCK - 1) / BLOCK * PARTS);
}

// A batch is [run][row][vector], so the tiles read it in address order.
INLINE void stage_block(void* batch, long height, long live, long row, long k, long depth,
                        const Floats parts[PARTS]) {
  const long run = k - k % RUN_LENGTH;
  Floats* staged =
      (Floats*)batch + (run * height + k - run) / LANES + row * run_vectors(run, depth);
  UNROLL for (int i = 0; i < PARTS; i += 2) store_pair(staged + i, parts + i);
}

// One run of WIDE rows of weights.
typedef struct {
  Floats decoded[RUN][WIDE];
  float scales[WIDE][RUN_LENGTH / BLOCK + LANES];
  const char* weights[WIDE];
  long length;
  int is_first;
} Run;

// The weights to prefetch, which are the next WIDE rows in address order.
typedef struct {
  const char* next;
  long pace;  // bytes for each call of add_pair
} Stream;

// Where a tile gets its weights.
typedef enum { DECODE, DECODE_AND_KEEP, KEPT } Source;

// Multiplies the vectors `v` and `v + 1` of a run.
INLINE void add_pair(Floats tile[][WIDE], int tall, Source source, const Floats* x, long x_pitch,
                     Run* run, unsigned long v) {
  if (source != KEPT) {
    Floats xs[2][2];
    UNROLL for (int i = 0; i < 4; ++i) xs[i / 2][i % 2] = x[i % 2 * x_pitch + v + i / 2];
    UNROLL for (int c = 0; c < WIDE; ++c) {
      Floats pair[2];
      load_pair(pair, run->weights[c], v * LANES, 2 * LANES);
      UNROLL for (int i = 0; i < 2; ++i) {
        if (QUANTIZED) pair[i] *= run->scales[c][v / PARTS];  // which is exact
        if (source == DECODE_AND_KEEP) run->decoded[v + i][c] = pair[i];
        UNROLL for (int r = 0; r < tall; ++r) accumulate(&tile[r][c], xs[i][r], pair[i]);
      }
    }
    return;
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    Floats xs[3];
    UNROLL for (int r = 0; r < tall; ++r) xs[r] = x[r * x_pitch + v + i];
    UNROLL for (int c = 0; c < WIDE; ++c) {
      const Floats w = run->decoded[v + i][c];
      UNROLL for (int r = 0; r < tall; ++r) accumulate(&tile[r][c], xs[r], w);
    }
  }
}

// Adds to `sums` the products of a run and `tall` rows of x, which are `x_pitch` vectors apart.
INLINE void add_tile(Floats sums[][WIDE], int tall, Source source, const Floats* x, long x_pitch,
                     Run* run, Stream* stream) {
  Floats tile[3][WIDE];
  UNROLL for (int r = 0; r < tall; ++r) {
    UNROLL for (int c = 0; c < WIDE; ++c) tile[r][c] = splat(0);
  }
  const unsigned long length = run->length;
  const long whole = (length + (source == KEPT ? 2 * LANES - 1 : 0)) / (2 * LANES) * 2;
  // With two tiles or more, each has at most half of the stream.
  const int most_bytes = source == DECODE ? PAIR_BYTES : PAIR_BYTES / 2;
  long v = 0;
  for (; v < whole; v += 2, stream->next += stream->pace) {
    add_pair(tile, tall, source, x, x_pitch, run, v);
    UNROLL for (int line = 0; line < most_bytes; line += 64) prefetch(stream->next + line);
  }
  if (source != KEPT && !QUANTIZED && v * LANES < length) {
    add_pair(tile, tall, KEPT, x, x_pitch, run, v);
  }
  UNROLL for (int r = 0; r < tall; ++r) {
    UNROLL for (int c = 0; c < WIDE; ++c) {
      sums[r][c] = run->is_first ? tile[r][c] : sums[r][c] + tile[r][c];
    }
  }
}

// The rows after the first two. Their tiles need every register, and so a function of their own.
OUTLINE void add_later_rows(Floats sums[][WIDE], const Floats* x, long pitch, long live, Run* run,
                            Stream stream) {
  long r = 2;
  for (; live - r == 3 || live - r > 4; r += 3) {
    add_tile(sums + r, 3, KEPT, x + r * pitch, pitch, run, &stream);
  }
  for (; r < live; r += 2) {
    add_tile(sums + r, 2, KEPT, x + r * pitch, live - r > 1 ? pitch : 0, run, &stream);
  }
}

// A whole run of f32 weights, two rows at a time, times up to FEW rows of x. The last row of x
// fills the tile. That idle work is free while memory is the limit, and it spaces the prefetches
// evenly, which is faster than the bursts of smaller tiles.
OUTLINE void add_few_rows(Floats sums[][WIDE], const Floats* x, long live, const Run* run,
                          const char* next) {
  const int is_first = run->is_first;
  const Floats* rows[FEW];
  UNROLL for (int r = 0; r < FEW; ++r) rows[r] = x + least(r, live - 1) * RUN;
  for (int left = 0; left < WIDE; left += 2) {
    const char* const weights[] = {run->weights[left], run->weights[left + 1]};
    Floats tile[FEW][2] = {0};
    for (long pair = 0; pair < RUN; pair += 2, next += 4 * sizeof(Floats)) {
      UNROLL for (int i = 0; i < 2; ++i) {
        const Floats first = load(weights[0], (pair + i) * LANES, F32);
        const Floats second = load(weights[1], (pair + i) * LANES, F32);
        UNROLL for (int r = 0; r < FEW; ++r) {
          const Floats value = rows[r][pair + i];
          accumulate(&tile[r][0], value, first), accumulate(&tile[r][1], value, second);
        }
      }
      UNROLL for (int line = 0; line < 4 * sizeof(Floats); line += 64) prefetch(next + line);
    }
    UNROLL for (int r = 0; r < FEW; ++r) {
      UNROLL for (int c = 0; c < 2; ++c) {
        sums[r][left + c] = is_first ? tile[r][c] : sums[r][left + c] + tile[r][c];
      }
    }
  }
}

// A tile that has too few rows of x repeats the last one, so `sums` may get more than `live` rows.
INLINE void add_run(Floats sums[][WIDE], const Floats* x, long pitch, long live, Run* run,
                    Stream stream) {
  if (W == F32 && LANES > 4 && live <= FEW && run->length == RUN_LENGTH) {
    return add_few_rows(sums, x, live, run, stream.next);
  }
  if (live <= 2) return add_tile(sums, 2, DECODE, x, live > 1 ? pitch : 0, run, &stream);
  add_tile(sums, 2, DECODE_AND_KEEP, x, pitch, run, &stream);
  add_later_rows(sums, x, pitch, live, run, stream);
}

// Decodes the elements after a run's last whole pair of vectors, ahead of the tiles.
OUTLINE void keep_tail(Run* run) {
  const long v = run->length / (2 * LANES) * 2;
  for (int c = 0; c < WIDE; ++c) {
    Floats pair[2];
    load_pair(pair, run->weights[c], v * LANES, run->length - v * LANES);
    run->decoded[v][c] = pair[0], run->decoded[v + 1][c] = pair[1];
  }
}

// Converts the scales of the run at `k`, and prefetches a share of the next rows' scales.
INLINE void load_run_scales(Run* run, const Matrix* w, long first, long k) {
  const long blocks = w->depth / BLOCK;
  for (int c = 0; c < WIDE; ++c) {
    const long at = least(first + c, w->columns - 1) * blocks + k / BLOCK;
    // Whole vectors load fastest, so this may read on into the next row.
    load_scales(run->scales[c], w->scales, at, least(LANES, w->columns * blocks - at));
  }
  const long next = (first + WIDE) * blocks + k / BLOCK * WIDE;
  UNROLL for (int line = 0; line < WIDE * LANES * SCALE_BYTES; line += 64) {
    prefetch((const char*)w->scales + next * SCALE_BYTES + line);
  }
}

// sums[r][c] gets the vector whose lanes add up to row r's product with row `first + c` of `w`.
OUTLINE void sum_rows(Floats sums[][WIDE], const void* batch, long height, long live,
                      const Matrix* w, long first) {
  Floats totals[MAX_ROWS][WIDE];
  Run run;
  const long depth = w->depth, tiles = 1 + live / 3;
  UNROLL for (int c = 0; c < WIDE; ++c) {
    run.weights[c] = weight_address(w->data, least(first + c, w->columns - 1) * depth);
  }
  Stream stream = {.pace = (PAIR_BYTES + tiles - 1) / tiles};
  for (long done = 1, k = 0; k < depth; ++done, k += RUN_LENGTH) {
    const int is_last = k + RUN_LENGTH >= depth;
    run.length = least(RUN_LENGTH, depth - k), run.is_first = !k;
    if (QUANTIZED) load_run_scales(&run, w, first, k);
    if (!QUANTIZED && run.length % (2 * LANES)) keep_tail(&run);
    stream.next = weight_address(w->data, (first + WIDE) * depth + k * WIDE) + AHEAD;
    add_run(sums, (const Floats*)batch + k / LANES * height, run_vectors(k, depth), live, &run,
            stream);
    UNROLL for (int c = 0; c < WIDE; ++c) run.weights[c] += RUN_BYTES;
    if (done % CARRIED || is_last) continue;
    for (long r = 0; r < live; ++r) {
      UNROLL for (int c = 0; c < WIDE; ++c) {
        if (done == CARRIED) totals[r][c] = splat(0);
        carry(&totals[r][c], &sums[r][c]);
      }
    }
  }
  for (long r = 0; r < live && depth > CARRIED * RUN_LENGTH; ++r) {
    UNROLL for (int c = 0; c < WIDE; ++c) sums[r][c] += totals[r][c];
  }
}

INLINE void dot_strip(Floats dots[][STRIP / LANES], const void* batch, long height, long live,
                      const Matrix* w, long first) {
  Floats sums[STRIP / WIDE][MAX_ROWS][WIDE];
  for (int p = 0; p < STRIP / WIDE; ++p) {
    sum_rows(sums[p], batch, height, live, w, first + p * WIDE);
  }
  for (long r = 0; r < live; ++r) {
    UNROLL for (int v = 0; v < STRIP / LANES; ++v) {
      Floats each[LANES];
      UNROLL for (int i = 0, c = v * LANES; i < LANES; ++i, ++c) {
        each[i] = sums[c / WIDE][r][c % WIDE];
      }
      dots[r][v] = sum_each(each);
    }
  }
}
