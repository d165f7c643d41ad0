// The dot of two packed operands on Intel's AMX.

// Registers 0 to 3 have a block of 32 x 32 sums, 4 and 5 the left operand, and 6 and 7 the right.
enum { kFrAmxSide = 16, kFrAmxBlock = 32 };

#define FR_AMX_ADD(type, c, a, b)                  \
  do {                                             \
    if (type == kFrBf16) FR_AMX_ADD_BF16(c, a, b); \
    if (type == kFrF16) FR_AMX_ADD_F16(c, a, b);   \
    if (type == kFrI8) FR_AMX_ADD_I8(c, a, b);     \
  } while (0)

// A block of products that the vector unit has yet to add to the sums. That work is spread over the
// next block's, since the two units run side by side.
typedef struct {
  f32 products[kFrAmxBlock][kFrAmxBlock];
} __attribute__((aligned(64))) FrAmxProducts;

typedef struct {
  int top, left, rows;  // `rows` counts those to finish
  bool is_wide;         // whether the block's second 16 columns exist
} FrAmxPlace;

FR_INLINE void fr_amx_finish(const FrDot* dot, FrDotShape s, const FrAmxProducts* block,
                             FrAmxPlace at, int first, int end) {
  FR_LOOP for (int r = first; r < fr_least(end, at.rows); ++r) {
    FR_UNROLL for (int c = 0; c < kFrAmxBlock; c += FR_V) {
      if (c >= kFrAmxSide && s.columns % kFrAmxBlock && !at.is_wide) break;
      fr_finish(dot, s, (i64)(at.top + r) * s.columns + at.left + c,
                FR_AT(f32, block->products[r] + c));
    }
  }
}

// AMX needs evenly spaced rows, so those of a borrowed left operand are copied, a block at a time.
// `blocks` has room for two. This copies rows `first` to `end`.
FR_INLINE void fr_amx_gather(char* blocks, const FrDot* dot, int stride, int first, int end) {
  FR_LOOP for (int r = first; r < end; ++r) {
    fr_copy_row(blocks + r % (2u * kFrAmxBlock) * stride, fr_tile_row(dot->a, true, r, 0), stride);
  }
}

// The panels are kFrAmxSide wide.
FR_INLINE void fr_dot_in_amx(const FrDot* given, FrDotShape s) {
  const FrDot dot = fr_trimmed(given, s);
  const FrPacking p = s.packing;
  const int rows = fr_least(dot.rows + 1, s.rows), stride = p.words * sizeof(u32);
  const int steps =
      fr_most((dot.depth + kFrAmxSide * p.per_word - 1) / (kFrAmxSide * p.per_word), 1);
  const int share = (kFrAmxBlock + steps - 1) / steps;  // rows to finish in each step
  const int alike = fr_round_up(dot.columns, kFrAmxBlock) + kFrAmxSide;
  const int blocks = fr_round_up(rows, kFrAmxBlock) / kFrAmxBlock *
                     (fr_round_up(fr_least(alike, s.columns), kFrAmxBlock) / kFrAmxBlock);
  FrPrefetcher prefetcher;
  fr_plan_prefetches(&prefetcher, given->next, blocks * steps);
  f32 last[256] __attribute__((aligned(64)));
  FrAmxProducts block;
  FrAmxPlace pending = {0};
  char gathered[2 * kFrAmxBlock * 256 * sizeof(u16)] __attribute__((aligned(64)));
  int copied = 0;  // rows
  FR_LOOP for (int top = 0; top < rows; top += kFrAmxBlock) {
    const char* left_block = (const char*)dot.a + top * stride;
    const int end = fr_least(top + kFrAmxBlock, rows), next_end = fr_least(end + kFrAmxBlock, rows);
    if (s.a_borrowed) {
      fr_amx_gather(gathered, &dot, stride, copied, end);
      copied = end, left_block = gathered + top % (2 * kFrAmxBlock) * stride;
    }
    const bool is_tall = top + kFrAmxSide < rows;
    FR_LOOP for (int left = 0; left < s.columns; left += kFrAmxBlock) {
      const bool is_wide = left + kFrAmxSide < s.columns;
      // Columns that are all alike have one panel, which serves for both halves.
      const int needed = fr_columns_needed(p, s.columns, dot.columns) - kFrAmxSide;
      const u32* b0 = dot.b + fr_panel_offset(p, fr_least(left, needed));
      const u32* b1 = dot.b + fr_panel_offset(p, fr_least(left + kFrAmxSide, needed));
      const char* a = left_block;
      if (left >= alike) {  // the block before had these very products
        fr_amx_finish(&dot, s, &block, pending, 0, kFrAmxBlock);
      } else {
        FR_AMX_ZERO(0);
        FR_AMX_ZERO(1);
        FR_AMX_ZERO(2);
        FR_AMX_ZERO(3);
        FR_LOOP for (int step = 0; step < steps; ++step) {
          FR_AMX_LOAD(4, a, stride);
          FR_AMX_STREAM(6, b0, kFrLine);
          FR_AMX_ADD(p.type, 0, 4, 6);
          FR_AMX_STREAM(7, b1, kFrLine);
          FR_AMX_ADD(p.type, 1, 4, 7);
          if (is_tall) {
            FR_AMX_LOAD(5, a + kFrAmxSide * stride, stride);
            FR_AMX_ADD(p.type, 2, 5, 6);
            FR_AMX_ADD(p.type, 3, 5, 7);
          }
          a += kFrLine, b0 += kFrAmxSide * kFrAmxSide, b1 += kFrAmxSide * kFrAmxSide;
          fr_amx_finish(&dot, s, &block, pending, step * share, (step + 1) * share);
          if (s.a_borrowed && copied < next_end) {
            fr_amx_gather(gathered, &dot, stride, copied, copied + 1);
            ++copied;
          }
          fr_prefetch_some(&prefetcher);
        }
        FR_AMX_STORE(0, &block.products[0][0], sizeof *block.products);
        FR_AMX_STORE(1, &block.products[0][kFrAmxSide], sizeof *block.products);
        if (is_tall) {
          FR_AMX_STORE(2, &block.products[kFrAmxSide][0], sizeof *block.products);
          FR_AMX_STORE(3, &block.products[kFrAmxSide][kFrAmxSide], sizeof *block.products);
        }
      }
      pending = (FrAmxPlace){top, left, fr_least(dot.rows - top, kFrAmxBlock), is_wide};
      if (dot.rows < fr_least(top + kFrAmxBlock, s.rows)) {
        fr_copy_row((char*)(last + left), (const char*)block.products[pending.rows],
                    sizeof *block.products);
      }
    }
  }
  fr_amx_finish(&dot, s, &block, pending, 0, kFrAmxBlock);
  fr_finish_padding(&dot, s, dot.rows, last);
}
