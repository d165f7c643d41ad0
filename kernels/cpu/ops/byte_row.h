// The products of matvec_batch.c in integers, for a batch with only one live row.
//
// The weights and their scales are read in address order, LANES blocks at a time, with no regard to
// where a row ends. So x is staged as a ring: its first blocks follow its last one again. The
// blocks' products go to L1, from where a strip's rows are then summed side by side.

#define MAX_LONE_BLOCKS 1024  // in a row, for which there is room on the stack
// The prefetch distance, in bytes of weights, as measured on Emerald Rapids and on Zen 3.
#define AHEAD (LANES == 16 ? 4096 : 1536)

INLINE int is_lone_row(long live, long depth) {
  return live == 1 && depth <= MAX_LONE_BLOCKS * BLOCK;
}

// A staged row has each field of Rounded in an array of its own.
typedef struct {
  unsigned *planes[PLANES + FLIPS], *starts;
  float* scales;
} Ring;

INLINE Ring ring_at(const void* batch, long blocks) {
  const long length = (blocks + 2 * LANES - 1) / LANES * LANES;  // keeps each array aligned
  Ring ring;
  unsigned* next = (unsigned*)batch;
  UNROLL for (int p = 0; p < PLANES + FLIPS; ++p, next += length * WORDS) ring.planes[p] = next;
  ring.starts = next, ring.scales = (float*)next + length;
  return ring;
}

INLINE void stage_lone_block(void* batch, long block, long blocks, Floats parts[PARTS]) {
  const Ring ring = ring_at(batch, blocks);
  Rounded rounded;
  round_block(&rounded, parts);
  for (; block < blocks + LANES; block += blocks) {
    UNROLL for (int p = 0; p < PLANES + FLIPS; ++p) {
      __builtin_memcpy(ring.planes[p] + block * WORDS, rounded.planes[p], BLOCK_BYTES);
    }
    ring.starts[block] = rounded.start, ring.scales[block] = rounded.scale;
  }
}

// Lane i is the sum of block i of `weights` with the ring's block `block + i`.
INLINE Words sum_blocks(const char* weights, const Ring* x, long block) {
  Words sums[WORDS];
  UNROLL for (int v = 0; v < WORDS; ++v) {
    const Words packed = AT(Words, weights + v * sizeof(Words));
    const long at = block * WORDS + v * LANES;
    const Words flips = AT(Words, x->planes[FLIPS] + at);
    sums[v] = multiply_codes(plane_of(packed, 0), AT(Words, x->planes[0] + at), flips);
    UNROLL for (int p = 1; p < PLANES; ++p) {
      sums[v] = add_codes(sums[v], plane_of(packed, p), AT(Words, x->planes[p] + at), flips);
    }
  }
  UNROLL for (int count = WORDS / 2; count; count /= 2) {
    UNROLL for (int i = 0; i < count; ++i) {
      Floats first, second;
      deal(&first, &second, (Floats)sums[2 * i], (Floats)sums[2 * i + 1], WORDS / count == LANES);
      sums[i] = add_sums((Words)first, (Words)second);
    }
  }
#if LANES == 8 && WORDS == 4  // no round of `deal` has crossed the halves
  sums[0] = SHUFFLE(sums[0], sums[0], ZIP_HALVES);
#endif
  return W_OFFSET || FLIPS ? add_sums(sums[0], AT(Words, x->starts + block)) : sums[0];
}

// The matrix's last `count` blocks, fewer than LANES.
OUTLINE Floats weigh_last_blocks(const Matrix* w, long count, const Ring* x, long block) {
  const long index = w->columns * (w->depth / BLOCK) - count;
  char copy[LANES * BLOCK_BYTES] = {0};
  __builtin_memcpy(copy, (const char*)w->data + index * BLOCK_BYTES, count * BLOCK_BYTES);
  return weigh_sums(sum_blocks(copy, x, block), load_weight_scales(w->scales, index, count));
}

// Stores the weighed sums of `count` blocks, from the start of row `first` on.
INLINE void weigh_blocks(Floats* out, const Ring* x, const Matrix* w, long first, long count) {
  const long blocks = w->depth / BLOCK, stride = LANES < blocks ? LANES : LANES % blocks;
  const char* weights = (const char*)w->data + first * blocks * BLOCK_BYTES;
  const char* scales = (const char*)w->scales + first * blocks * SCALE_BYTES;
  long block = 0;
  if (count >= LANES) {
    // Each turn weighs the sums of the turn before, which hides the latency of their last steps.
    Words sums = sum_blocks(weights, x, 0);
    for (const Floats* const last = out + count / LANES - 1;; scales += LANES * SCALE_BYTES) {
      UNROLL for (int line = 0; line < LANES * BLOCK_BYTES; line += 64) {
        prefetch(weights + AHEAD + line);
      }
      prefetch(scales + AHEAD / BLOCK_BYTES * SCALE_BYTES);
      block = block + stride < blocks ? block + stride : block + stride - blocks;
      if (out == last) break;
      const Words next = sum_blocks(weights += LANES * BLOCK_BYTES, x, block);
      *out++ = weigh_sums(sums, load_weight_scales(scales, 0, LANES));
      sums = next;
    }
    *out++ = weigh_sums(sums, load_weight_scales(scales, 0, LANES));
  }
  if (count % LANES) *out = weigh_last_blocks(w, count % LANES, x, block);
}

OUTLINE void dot_lone_row(Floats dots[WIDE], const void* batch, const Matrix* w, long first) {
  const long blocks = w->depth / BLOCK, count = least(w->columns - first, STRIP) * blocks;
  const Ring x = ring_at(batch, blocks);
  Floats weighed[WIDE * MAX_LONE_BLOCKS + 1], totals[WIDE] = {0};
  weigh_blocks(weighed, &x, w, first, count);
  weighed[WIDE * blocks] = splat(0);  // the last loads pass the end, and a strip may lack rows
  for (long v = (count + LANES - 1) / LANES; v < WIDE * blocks; ++v) weighed[v] = splat(0);
  for (long b = 0; b < blocks; b += 4) {
    Words columns[WIDE][4];
    UNROLL for (int c = 0; c < WIDE; ++c) {
      load_transposed(columns[c], (const char*)((float*)(weighed + c * blocks) + b), 4 * blocks);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      if (b + i == blocks) break;
      UNROLL for (int c = 0; c < WIDE; ++c) {
        totals[c] = add_scaled(totals[c], (Floats)columns[c][i], x.scales[b + i]);
      }
    }
  }
  UNROLL for (int c = 0; c < WIDE; ++c) dots[c] = totals[c];
}
