// The products of matvec_batch.c on AMX, for bf16 weights. x is rounded to bf16.
//
// The weights are the left operand, which AMX loads from where they lie, so only x is packed. The
// sums come out transposed. K is a multiple of BLOCK, and N of SIDE.
//
// The processor's own prefetcher follows a strip's rows, so prefetch instructions gain nothing.

#define SIDE 16  // rows in a register, and words in a row
#define STRIP (2 * SIDE)
#define LINE 64  // bytes in a cache line, and in a register's row

// A batch is [SIDE rows][pair of terms][row], so each block of SIDE rows is one register.
INLINE void stage_block(void* batch, long height, long live, long row, long k, long depth,
                        const Floats parts[PARTS]) {
  unsigned short halves[BLOCK];
  UNROLL for (int i = 0; i < PARTS; ++i) store(halves, i * LANES, BF16, parts[i]);
  unsigned* const staged = (unsigned*)batch + (row / SIDE * depth + k) / 2 * SIDE + row % SIDE;
  UNROLL for (int i = 0; i < SIDE; ++i) staged[i * SIDE] = AT(unsigned, halves + 2 * i);
}

// Copies the sums [column][row] of STRIP rows of x to `dots`, as [row][column].
INLINE void transpose_sums(Floats dots[][STRIP / LANES], Words sums[STRIP][STRIP / LANES],
                           long rows) {
  for (int top = 0; top < rows; top += LANES) {
    for (int left = 0; left < STRIP; left += LANES) {
      Words square[LANES];
      UNROLL for (int i = 0; i < LANES; ++i) square[i] = sums[left + i][top / LANES];
      transpose(square);
      UNROLL for (int i = 0; i < LANES; ++i) dots[top + i][left / LANES] = (Floats)square[i];
    }
  }
}

// Registers 0 to 3 have the sums, 4 and 5 the halves of the strip, and 6 and 7 rows of x.
INLINE void dot_strip(Floats dots[][STRIP / LANES], const void* batch, long height, long live,
                      const Matrix* w, long first) {
  const long pitch = 2 * w->depth;
  const char* const upper = weight_address(w->data, first * w->depth);
  const char* const lower = upper + (first + SIDE < w->columns ? SIDE * pitch : 0);
  fr_amx_configure();
  for (long top = 0; top < live; top += STRIP) {
    const char* const x = (const char*)batch + top * pitch;
    const int is_tall = top + SIDE < live;
    FR_AMX_ZERO(0);
    FR_AMX_ZERO(1);
    FR_AMX_ZERO(2);
    FR_AMX_ZERO(3);
    for (long at = 0; at < pitch; at += LINE) {
      FR_AMX_STREAM(4, upper + at, pitch);
      FR_AMX_STREAM(6, x + SIDE * at, LINE);
      FR_AMX_ADD_BF16(0, 4, 6);
      FR_AMX_STREAM(5, lower + at, pitch);
      FR_AMX_ADD_BF16(2, 5, 6);
      if (is_tall) {
        FR_AMX_STREAM(7, x + SIDE * (pitch + at), LINE);
        FR_AMX_ADD_BF16(1, 4, 7);
        FR_AMX_ADD_BF16(3, 5, 7);
      }
    }
    Words sums[STRIP][STRIP / LANES];
    FR_AMX_STORE(0, &sums[0][0], sizeof *sums);
    FR_AMX_STORE(1, &sums[0][SIDE / LANES], sizeof *sums);
    FR_AMX_STORE(2, &sums[SIDE][0], sizeof *sums);
    FR_AMX_STORE(3, &sums[SIDE][SIDE / LANES], sizeof *sums);
    transpose_sums(dots + top, sums, least(live - top, STRIP));
  }
  fr_amx_release();
}
