// What stage_batch.c and matvec_batch.c share.
//
// x is converted once for all workgroups, in batches of `height` rows, at most MAX_ROWS. A batch
// has room for its rows as f32, or as bf16 for AMX, each padded to whole blocks. float_dots.h,
// byte_dots.h and amx_dots.h each lay a batch out in their own way, and define:
//
//   STRIP        the rows of weights that dot_strip takes, which divides a workgroup's share
//   stage_block  stores a block of one row of x, in a batch that has `live` rows
//   dot_strip    multiplies a batch's first `live` rows by a strip, and gives a lane to each column

typedef struct {
  const void *data, *scales;
  long columns, depth;
} Matrix;
