// Computes a tile of a product of two bf16, two f16 or two i8 matrices, on the tensor cores of
// sm_90a.
//
// Each of two warpgroups computes 64 rows of the tile, with operands in shared memory. Shared
// memory is a pipeline of four stages, each with 128 bytes of every row of both operands. Two
// stages load while up to two are multiplied. Every row must start on a multiple of 16 bytes.
// _tiled in ops/_cuda.py sizes the shared memory: kStages * kStageBytes, and 1,024 bytes to align
// it.
//
// The tensor cores truncate as they accumulate, so a long sum of floats comes out too small in
// magnitude. With the option SHORT_SUMS they sum only one stage at a time, and that sum is added in
// f32. Each output then takes three registers (the stage's sum, a partial sum and a Kahan total),
// so the tile is half as wide.

constexpr int kThreads = 256, kTileRows = 128, kTileColumns = SHORT_SUMS ? 128 : 256;
constexpr int kSums = kTileColumns / 2, kResident = 1;
constexpr int kStages = 4, kRowBytes = 128, kStageBytes = (kTileRows + kTileColumns) * kRowBytes;

#if X == INT8
#define SUM(i) "+r"(sums[i])
#define SHAPE "k32.s32.s8.s8 "
#define MODIFIERS
#else
#define SUM(i) "+f"(sums[i])
#define MODIFIERS ", 1, 1, 0, 0"  // neither operand is negated or transposed
#if X == BF16
#define SHAPE "k16.f32.bf16.bf16 "
#else
#define SHAPE "k16.f32.f16.f16 "
#endif
#endif

#define SUMS_4(i) SUM(i), SUM(i + 1), SUM(i + 2), SUM(i + 3)
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define LOW_REGISTERS                                                                          \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, " \
  "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, " \
  "%56, %57, %58, %59, %60, %61, %62, %63"
#define HIGH_REGISTERS                                                                         \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, " \
  "%82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, " \
  "%100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, " \
  "%115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#if SHORT_SUMS
#define ALL_SUMS SUMS_64(0)
#define OPERATION "m64n128" SHAPE "{" LOW_REGISTERS "}, %64, %65, %66"
#else
#define ALL_SUMS SUMS_64(0), SUMS_64(64)
#define OPERATION "m64n256" SHAPE "{" LOW_REGISTERS ", " HIGH_REGISTERS "}, %128, %129, %130"
#endif

// The wgmma matrix descriptor of the rows at `address` in shared memory: each 8 rows start 1,024
// bytes after the last 8, with the 128-byte swizzle.
FR_INLINE u64 describe(u32 address) {
  return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

// Starts the product over 32 bytes of each row. The result is added to `sums` if `Adds`, and
// otherwise replaces them.
template <bool Adds>
FR_INLINE void wgmma(Sum (&sums)[kSums], u32 a, u32 b) {
  asm volatile("wgmma.mma_async.sync.aligned." OPERATION MODIFIERS ";"
               : ALL_SUMS
               : "l"(describe(a)), "l"(describe(b)), "n"(int(Adds)));
}

// Starts the product over one stage.
FR_INLINE void start_stage(Sum (&sums)[kSums], u32 a, u32 b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  wgmma<!SHORT_SUMS>(sums, a, b);
  UNROLL for (int k = 32; k < kRowBytes; k += 32) wgmma<true>(sums, a + k, b + k);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

FR_INLINE void await_stages(Sum (&sums)[kSums]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL_SUMS::"memory");
}

// Starts an asynchronous copy of 128 bytes, from `offset` on, of each row of a tile. Bytes past the
// end of a row become zeros.
template <int Rows>
FR_INLINE void copy_rows(u32 tile, const void* matrix, int first, int count, u32 pitch,
                         u32 offset) {
  const u32 chunk = threadIdx.x % 8, line = threadIdx.x / 8, at = offset + 16 * chunk;
  const u8* const source = static_cast<const u8*>(matrix) + (at < pitch ? at : 0);
  const u32 target = tile + line * kRowBytes + 16 * (chunk ^ line % 8);
  UNROLL for (int r = 0; r < Rows; r += kThreads / 8) {
    const u32 row = min(first + r + int(line), count - 1);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target + r * kRowBytes),
                 "l"(source + u64(row) * pitch), "r"(at < pitch ? 16 : 0)
                 : "memory");
  }
}

// The row and column in the tile of a thread's sum `i`.
FR_INLINE int row_of(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + (i & 2) * 4; }
FR_INLINE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

FR_INLINE void multiply(Sum (&sums)[kSums], const void* x, const void* data, const void*, int rows,
                        int columns, int depth, int top, int left) {
  const u32 base = __cvta_generic_to_shared(fr_dynamic_shared) + 1023 & ~1023u;
  const u32 pitch = u32(depth) * (bits_of(X) / 8), steps = (pitch + kRowBytes - 1) / kRowBytes;
  const auto stage = [&](u32 step) { return base + step % kStages * kStageBytes; };
  const auto copy = [&](u32 step) {
    if (step < steps) {
      copy_rows<kTileRows>(stage(step), x, top, rows, pitch, step * kRowBytes);
      copy_rows<kTileColumns>(stage(step) + kTileRows * kRowBytes, data, left, columns, pitch,
                              step * kRowBytes);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  // If the loop could be skipped, ptxas would serialise the wgmma instructions in it.
  __builtin_assume(steps > 0);
#if SHORT_SUMS
  f32 stage_sums[kSums] = {}, totals[kSums] = {};
#endif
  copy(0);
  copy(1);
  for (u32 step = 0; step < steps; ++step) {
    // After the barrier, this step's stage has been loaded. Both warpgroups have also finished
    // multiplying step - 2, so copy(step + 2) may overwrite that step's stage.
    asm volatile("cp.async.wait_group 1; fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    const u32 a = stage(step) + threadIdx.x / 128 * 64 * kRowBytes;
    const u32 b = stage(step) + kTileRows * kRowBytes;
#if SHORT_SUMS
    start_stage(stage_sums, a, b);
    copy(step + 2);
    await_stages(stage_sums);
    UNROLL for (int i = 0; i < kSums; ++i) sums[i] += stage_sums[i];
    if ((step + 1) % kRun == 0) {
      UNROLL for (int i = 0; i < kSums; ++i) carry(totals[i], sums[i]);
    }
#else
    start_stage(sums, a, b);
    copy(step + 2);
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
#endif
  }
#if SHORT_SUMS
  UNROLL for (int i = 0; i < kSums; ++i) sums[i] += totals[i];
#else
  await_stages(sums);
#endif
}
