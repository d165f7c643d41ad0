// The products of matvec_batch.c in integers, for INT8 and INT4 weights with precision "fast".
//
// A block of STRIP rows of weights is transposed, so that each 32-bit lane belongs to one row. A
// step multiplies such a vector by one broadcast word of x. So a lane sums a whole block, and the
// two scales are applied once for all of its 32 products. A batch is [block][row] of Rounded,
// unless it has only one live row, which byte_row.h takes.

#define TALL (8 / WIDE)  // rows of x in a register tile

INLINE void stage_block(void* batch, long height, long live, long row, long k, long depth,
                        Floats parts[PARTS]) {
  if (is_lone_row(live, depth)) return stage_lone_block(batch, k / BLOCK, depth / BLOCK, parts);
  round_block((Rounded*)batch + k / BLOCK * height + row, parts);
}

// Multiplies `tall` rows of x by a block that `decode_block` has stored.
INLINE void add_tile(Floats sums[][WIDE], int tall, const Rounded* x, const Words w[STEPS][WIDE],
                     const Floats scales[WIDE]) {
  Words tile[TALL][WIDE];
  UNROLL for (int r = 0; r < tall; ++r) {
    UNROLL for (int c = 0; c < WIDE; ++c) tile[r][c] = x[r].start + (Words){0};
  }
  UNROLL for (int step = 0; step < STEPS; ++step) {
    UNROLL for (int r = 0; r < tall; ++r) {
      const Words codes = x[r].planes[step / WORDS][step % WORDS] + (Words){0};
      const Words flips = x[r].planes[FLIPS][step % WORDS] + (Words){0};
      UNROLL for (int c = 0; c < WIDE; ++c) {
        tile[r][c] = add_codes(tile[r][c], w[step][c], codes, flips);
      }
    }
  }
  UNROLL for (int r = 0; r < tall; ++r) {
    UNROLL for (int c = 0; c < WIDE; ++c) {
      sums[r][c] = add_scaled(sums[r][c], weigh_sums(tile[r][c], scales[c]), x[r].scale);
    }
  }
}

// Inlined in a loop, a tile would have its loads of weights hoisted, and then spilled.
OUTLINE void add_tall_tile(Floats sums[][WIDE], const Rounded* x, const Words w[STEPS][WIDE],
                           const Floats scales[WIDE]) {
  add_tile(sums, TALL, x, w, scales);
}

OUTLINE void add_flat_tile(Floats sums[][WIDE], const Rounded* x, const Words w[STEPS][WIDE],
                           const Floats scales[WIDE]) {
  add_tile(sums, 1, x, w, scales);
}

// Stores a block of a strip in `steps`, and prefetches as many bytes from `next` on.
INLINE void decode_block(Words steps[][WIDE], const char* block, long pitch, const char* next) {
  UNROLL for (int c = 0; c < WIDE; ++c) {
    UNROLL for (int word = 0; word < WORDS; word += 4) {
      Words packed[4];
      load_transposed(packed, block + c * LANES * pitch + 4 * word, pitch);
      UNROLL for (int i = 0; i < LANES / 4; ++i, next += 64) prefetch(next);
      UNROLL for (int i = 0; i < 4 * PLANES; ++i) {
        const int plane = i % PLANES;
        steps[plane * WORDS + word + i / PLANES][c] = plane_of(packed[i / PLANES], plane);
      }
    }
  }
}

// Up to LANES consecutive blocks of a strip.
typedef struct {
  Floats scales[LANES][WIDE];
  Words copies[STRIP][WORDS];
  const char* weights;  // in the matrix, or in `copies`
  long pitch, blocks;
} Stretch;

// Past a row's end the scales are the next row's, since whole vectors load fastest.
INLINE void load_stretch_scales(Stretch* stretch, const Matrix* w, long first, long block) {
  const long blocks = w->depth / BLOCK, end = w->columns * blocks, start = first * blocks + block;
  const int is_inside = start + (STRIP - 1) * blocks + LANES <= end;
  for (int c = 0; c < WIDE; ++c) {
    Words square[LANES];
    if (is_inside) {
      UNROLL for (int i = 0; i < LANES; ++i) {
        square[i] = (Words)load_weight_scales(w->scales, start + (c * LANES + i) * blocks, LANES);
      }
    } else {
      for (long i = 0, at = start + c * LANES * blocks; i < LANES; ++i, at += blocks) {
        square[i] = (Words)load_weight_scales(w->scales, at, end - at);
      }
    }
    transpose(square);
    UNROLL for (int i = 0; i < LANES; ++i) stretch->scales[i][c] = (Floats)square[i];
  }
}

// Rows are used where they lie, with two exceptions. The last strip may lack some. And with some
// pitches more rows fall in one set of L1 than it has ways, so each line would be fetched many
// times.
INLINE void locate_stretch(Stretch* stretch, const Matrix* w, long first, long block) {
  const long pitch = w->depth / BLOCK * BLOCK_BYTES, rows = least(STRIP, w->columns - first);
  const char* const source = (const char*)w->data + first * pitch + block * BLOCK_BYTES;
  stretch->blocks = least(LANES, w->depth / BLOCK - block);
  stretch->weights = source, stretch->pitch = pitch;
  if (rows == STRIP && pitch % (16 * 4096 / STRIP)) return;
  stretch->weights = (const char*)stretch->copies, stretch->pitch = sizeof *stretch->copies;
  for (long i = 0; i < STRIP; ++i) {
    const char* const row = source + least(i, rows - 1) * pitch;
    if (stretch->blocks < LANES) {
      __builtin_memcpy(stretch->copies[i], row, stretch->blocks * BLOCK_BYTES);
    } else {
      UNROLL for (int j = 0; j < WORDS; ++j) stretch->copies[i][j] =
          AT(Words, row + j * sizeof(Words));
    }
  }
}

OUTLINE void add_to_rows(Floats dots[][WIDE], const Rounded* x, long height, long live,
                         const Stretch* stretch, const char* next) {
  for (long b = 0; b < stretch->blocks; ++b, x += height, next += STRIP * BLOCK_BYTES) {
    Words steps[STEPS][WIDE];
    decode_block(steps, stretch->weights + b * BLOCK_BYTES, stretch->pitch, next);
    long r = 0;
    for (; r + TALL <= live; r += TALL) add_tall_tile(dots + r, x + r, steps, stretch->scales[b]);
    for (; r < live; ++r) add_flat_tile(dots + r, x + r, steps, stretch->scales[b]);
  }
}

OUTLINE void dot_strip(Floats dots[][WIDE], const void* batch, long height, long live,
                       const Matrix* w, long first) {
  if (is_lone_row(live, w->depth)) return dot_lone_row(dots[0], batch, w, first);
  __builtin_memset(dots, 0, live * sizeof *dots);
  const long blocks = w->depth / BLOCK;
  for (long block = 0; block < blocks; block += LANES) {
    Stretch stretch;
    locate_stretch(&stretch, w, first, block);
    load_stretch_scales(&stretch, w, first, block);
    // The next strip is prefetched in address order, as many blocks of it as are multiplied here.
    const long ahead = (first + STRIP) * blocks + block * STRIP;
    UNROLL for (int line = 0; line < STRIP * LANES * SCALE_BYTES; line += 64) {
      prefetch((const char*)w->scales + ahead * SCALE_BYTES + line);
    }
    const char* const next = (const char*)w->data + ahead * BLOCK_BYTES;
    const Rounded* const x = (const Rounded*)batch + block * height;
    add_to_rows(dots, x, height, live, &stretch, next);
  }
}
