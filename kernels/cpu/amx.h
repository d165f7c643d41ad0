// The dot of two packed operands on Intel's AMX, whose eight registers have 16 rows of 16 words.
//
// The instructions are given as bytes, so that any assembler takes them. They need the permission
// that toolchain/cpu.py asks for. A bf16 product treats subnormal operands and results as 0.

// Registers 0 to 3 have a block of 32 x 32 sums, 4 and 5 the left operand, and 6 and 7 the right.
enum { kFrAmxSide = 16, kFrAmxBlock = 32 };

#ifndef FR_AMX_LOAD
// A VEX instruction of the map 0F38. `third` is a register, and `prefix` is 1 for 66, 2 for F3 and
// 3 for F2.
#define FR_AMX(prefix, third, opcode, operands) \
  ".byte 0xc4, 0xe2, (15 - " #third ") * 8 + " #prefix ", " #opcode ", " operands
// The operand (%rax, %rdx), which gives the first row and the stride.
#define FR_AMX_MOVE(prefix, n, at, stride)                                                   \
  __asm__ volatile(FR_AMX(prefix, 0, 0x4b, #n " * 8 + 4, 0x10")::"a"(at), "d"((i64)(stride)) \
                   : "memory")
#define FR_AMX_LOAD(n, at, stride) FR_AMX_MOVE(3, n, at, stride)                    // tileloadd
#define FR_AMX_STREAM(n, at, stride) FR_AMX_MOVE(1, n, at, stride)                  // tileloaddt1
#define FR_AMX_STORE(n, at, stride) FR_AMX_MOVE(2, n, at, stride)                   // tilestored
#define FR_AMX_ZERO(n) __asm__ volatile(FR_AMX(3, 0, 0x49, "0xc0 + " #n " * 8")::)  // tilezero
#define FR_AMX_PRODUCT(prefix, opcode, c, a, b) \
  __asm__ volatile(FR_AMX(prefix, b, opcode, "0xc0 + " #c " * 8 + " #a)::)
#define FR_AMX_ADD(type, c, a, b)                                          \
  do {                                                                     \
    if (type == kFrBf16) FR_AMX_PRODUCT(2, 0x5c, c, a, b); /* tdpbf16ps */ \
    if (type == kFrF16) FR_AMX_PRODUCT(3, 0x5c, c, a, b);  /* tdpfp16ps */ \
    if (type == kFrI8) FR_AMX_PRODUCT(3, 0x5e, c, a, b);   /* tdpbssd */   \
  } while (0)

// Each call of the entry configures its thread's registers, and releases them at the end, so that
// the system need not save them.
FR_INLINE void fr_amx_configure(void) {
  static const struct __attribute__((aligned(64))) {
    u8 palette, reserved[15];
    u16 bytes[16];
    u8 rows[16];
  } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  __asm__ volatile(FR_AMX(0, 0, 0x49, "0")::"a"(&shapes) : "memory");  // ldtilecfg (%rax)
}

FR_INLINE void fr_amx_release(void) { __asm__ volatile(FR_AMX(0, 0, 0x49, "0xc0")::); }
#endif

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
