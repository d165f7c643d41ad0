// Rows of 16-bit activations times 16-bit weights, for sm_90a.
//
// One thread asks the tensor memory accelerator (TMA) for the operands, in steps of 64 terms, and
// keeps a ring of STAGES steps full. It starts on the weights while earlier kernels still run.
// CONSUMERS warpgroups multiply 64 rows of x each, with wgmma. A workgroup goes from tile to tile,
// so that the next tile's operands arrive during an epilogue.
//
// With SPLITS, the workgroups of a cluster each take a part of one tile's steps. They add up their
// sums in a fixed order, through distributed shared memory.
//
// Options: the types W (which x has too), BIAS, RESIDUAL and OUT; BIASED, GATED and ADDS (a
// residual); the function ACTIVATION; ROWS and COLUMNS, of a tile; THREADS, CONSUMERS, STAGES and
// SPLITS; SHARED_BYTES; and the struct PRODUCT, which PRODUCT_DEFINITION defines. The result's
// columns are a multiple of 16, and `residual` and `out` start on a multiple of 16 bytes.

PRODUCT_DEFINITION

constexpr int kConsumerThreads = 128 * CONSUMERS;
constexpr int kStep = 64, kRowBytes = 2 * kStep;  // the width of the 128-byte swizzle
constexpr int kWidth = COLUMNS * kMatrices;       // the gate's columns, and then those of `up`
constexpr int kXBytes = ROWS * kRowBytes, kStageBytes = kXBytes + kWidth * kRowBytes;
constexpr int kRingBytes = STAGES * kStageBytes, kBand = 2048 / (64 * CONSUMERS);

// After the ring comes room for a strip of each warp, padded against bank conflicts.
constexpr int kStagedPitch = 40, kBarriers = kRingBytes + 4 * CONSUMERS * 16 * kStagedPitch * 4;

static_assert(kBarriers + 16 * STAGES == SHARED_BYTES, "the barriers come last");
static_assert(ROWS % 8 == 0 && COLUMNS % 16 == 0, "a swizzle repeats every 8 rows");
static_assert(ROWS + kWidth >= 64 * CONSUMERS, "rows that x lacks are read from the weights");

extern __shared__ __align__(1024) u8 ring_memory[];

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Unlike `fr_shared_address`, this keeps the workgroup's number in its cluster, which the TMA
// needs.
FR_INLINE u32 ring() { return __cvta_generic_to_shared(ring_memory); }

// A place in the ring. A stage's `full` barrier counts bytes, and its `empty` barrier warps.
struct Stage {
  u32 index = 0, phase = 0;

  __device__ u32 x() const { return ring() + index * kStageBytes; }
  __device__ u32 weights() const { return x() + kXBytes; }
  __device__ u32 full() const { return ring() + kBarriers + 16 * index; }
  __device__ u32 empty() const { return full() + 8; }
  __device__ void advance() {
    if (++index == STAGES) index = 0, phase ^= 1;
  }
};

FR_INLINE void await_phase(u32 barrier, u32 phase) {
  asm volatile(
      "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra AGAIN; }" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

FR_INLINE void copy_box(u32 to, const TensorMap& map, int row, int step, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(step * kStep), "r"(row), "r"(barrier)
      : "memory");
}

// The tiles of the result, and this workgroup's steps of each.
struct Work {
  int down, across, first_step, end_step;

  __device__ int tiles() const { return down * across; }
  // Tiles are numbered down the columns of a band, so that their operands meet in L2.
  __device__ int2 corner(u32 tile) const {
    const u32 first = tile / (kBand * across) * kBand, within = tile - first * across;
    const u32 height = min(kBand, down - first);
    return {int(first + within % height) * ROWS, int(within / height) * COLUMNS};
  }
};

FR_INLINE void produce(const Work& work, const TensorMap& x, const TensorMap& w,
                       const TensorMap& up) {
  const auto request_weights = [&](Stage stage, int left, int step) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(stage.full()),
                 "n"(kStageBytes)
                 : "memory");
    copy_box(stage.weights(), w, left, step, stage.full());
    if (GATED) copy_box(stage.weights() + COLUMNS * kRowBytes, up, left, step, stage.full());
  };
  asm volatile("prefetch.tensormap [%0];" ::"l"(&x));
  int2 corner = work.corner(blockIdx.y);
  int early = min(STAGES, work.end_step - work.first_step);
  for (u32 n = 0; n < early; ++n) request_weights({n}, corner.y, work.first_step + n);
  fr_await_predecessors();

  Stage stage;
  for (int tile = blockIdx.y; tile < work.tiles(); corner = work.corner(tile += gridDim.y)) {
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, stage.advance()) {
      if (early) {
        --early;
      } else {
        await_phase(stage.empty(), stage.phase ^ 1);
        request_weights(stage, corner.y, step);
      }
      copy_box(stage.x(), x, corner.x, step, stage.full());
    }
    if (tile + gridDim.y >= work.tiles()) break;
  }
}

// A lane has two rows, 8 apart. Of each it has a pair of every 8 columns.
using Sums = f32[2][kWidth / 4];

FR_INLINE u64 descriptor_of(u32 address) {
  constexpr u64 kSwizzled = 1ull << 62, kGroupPitch = u64(8 * kRowBytes / 16) << 32;
  return kSwizzled | kGroupPitch | 1 << 16 | (address & 0x3ffff) / 16;
}

FR_INLINE void multiply(Sums& sums, Stage& stage, int steps, int consumer) {
  const auto release = [](u32 barrier) {
    if (threadIdx.x % 32) return;
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  };
  u32 previous = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, stage.advance()) {
    const u64 a = descriptor_of(stage.x() + consumer * 64 * kRowBytes);
    const u64 b = descriptor_of(stage.weights());
    await_phase(stage.full(), stage.phase);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    FR_UNROLL for (int k = 0; k < kStep / 16; ++k) {
      PRODUCT::run(sums[0], sums[1], a + 2 * k, b + 2 * k, step | k);
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (step) release(previous);
    previous = stage.empty();
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  release(previous);
  // No read of the sums may move above that wait.
  FR_UNROLL for (auto& row : sums) FR_UNROLL for (f32& sum : row) asm volatile("" : "+f"(sum));
}

// The epilogue takes a warp's 16 rows in strips of 32 columns. The last may be half a strip.
constexpr int kStrips = (COLUMNS + 31) / 32;

// A lane's part of a strip, as in `Sums`.
struct Strip {
  f32 at[kMatrices][2][8];
};

FR_INLINE Strip strip_of(const Sums& sums, int strip) {
  Strip s;
  FR_UNROLL for (int n = 0; n < 16 * kMatrices; ++n) {
    const int within = min(8 * strip + n % 8, COLUMNS / 4 - 1);
    s.at[n / 16][n / 8 % 2][n % 8] = sums[n / 8 % 2][n / 16 * COLUMNS / 4 + within];
  }
  return s;
}

// A warp's part of the result. L1 takes a cycle for each line that an instruction touches, so a
// strip goes through shared memory, after which eight lanes share a row and each has a quad.
struct Result {
  const void *bias, *residual;
  void* out;
  int top, left, bottom, right, pitch;

  using Quads = float4[4];
  __device__ int row(int quad) const { return top + 4 * quad + threadIdx.x % 32 / 8; }
  __device__ int column(int strip) const { return left + 32 * strip + threadIdx.x % 8 * 4; }
  __device__ bool has(int quad, int strip) const {
    return row(quad) < bottom && column(strip) < right;
  }
  template <int Format>
  __device__ u8* address(const void* array, int quad, int strip) const {
    const u8* const first = address_of<Format>(array, row(quad) * pitch + column(0));
    return const_cast<u8*>(first) + strip * 4 * bits_of(Format);
  }

  __device__ void prefetch_residual() const {
    const int strip = threadIdx.x % 8;
    FR_UNROLL for (int quad = 0; quad < 4 * ADDS; ++quad) {
      if (has(quad, strip)) fr_prefetch(address<RESIDUAL>(residual, quad, strip));
    }
  }

  __device__ void load_residual(Quads& addends, int strip) const {
    FR_UNROLL for (int quad = 0; quad < 4; ++quad) {
      addends[quad] = ADDS && has(quad, strip)
                          ? load_quad<RESIDUAL>(address<RESIDUAL>(residual, quad, strip), 0)
                          : float4{};
    }
  }

  __device__ void write(const Strip& s, const Quads& addends, int strip) const {
    using Staged = f32[16][kStagedPitch];
    Staged& staged = reinterpret_cast<Staged*>(ring_memory + kRingBytes)[threadIdx.x / 32];
    __syncwarp();
    FR_UNROLL for (int n = 0; n < 8; n += 2) {
      const int within = 4 * n + 2 * lane_quarter(), first = left + 32 * strip + within;
      f32 offsets[2] = {};
      FR_UNROLL for (int e = 0; e < 2 * BIASED; ++e) {
        if (first < right) offsets[e] = load<BIAS>(bias, first + e);
      }
      FR_UNROLL for (int half = 0; half < 2; ++half) {
        const f32 *const sums = s.at[0][half] + n, *const ups = s.at[GATED][half] + n;
        reinterpret_cast<float2&>(staged[8 * half + lane_row()][within]) = {
            activated({sums[0], ups[0]}, offsets[0]), activated({sums[1], ups[1]}, offsets[1])};
      }
    }
    __syncwarp();
    FR_UNROLL for (int quad = 0; quad < 4; ++quad) {
      float4 v = reinterpret_cast<float4*>(staged[row(quad) - top])[threadIdx.x % 8];
      const float4 a = addends[quad];
      if (ADDS) v = {v.x + a.x, v.y + a.y, v.z + a.z, v.w + a.w};
      if (!has(quad, strip)) continue;
      void* const to = address<OUT>(out, quad, strip);
      constexpr FrHalf kHalf = OUT == F16 ? kFrF16 : kFrBf16;
      if (OUT == F32) {
        *static_cast<float4*>(to) = v;
      } else {
        *static_cast<uint2*>(to) = {fr_round_pair<kHalf>(v.x, v.y), fr_round_pair<kHalf>(v.z, v.w)};
      }
    }
  }
};

// A run's loads come before its stores, which would hold them up, since `out` may be `residual`.
FR_INLINE void write_tile(const Sums& sums, const Result& result) {
  constexpr int kRun = THREADS == 384 ? 3 : 2;
  Result::Quads addends[kRun];
  FR_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
    FR_UNROLL for (int n = 0; n < kRun; ++n) {
      if (strip % kRun == 0 && strip + n < kStrips) result.load_residual(addends[n], strip + n);
    }
    result.write(strip_of(sums, strip), addends[strip % kRun], strip);
  }
}

// Each workgroup of the cluster adds up and writes every SPLITS-th strip.
FR_INLINE void write_shared_tile(const Sums& sums, const Result& result) {
  constexpr int kQuads = sizeof(Strip) / sizeof(float4);
  using Parts = float4[kStrips][kQuads][kConsumerThreads];
  static_assert(SPLITS == 1 || sizeof(Parts) <= kRingBytes, "the sums must fit the ring");
  Parts& own = *reinterpret_cast<Parts*>(ring_memory);
  const bool has_rows = result.top < result.bottom;
  asm volatile("bar.sync 1, %0;" ::"n"(kConsumerThreads) : "memory");  // the ring is free
  FR_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
    const Strip s = strip_of(sums, strip);
    FR_UNROLL for (int n = 0; n < kQuads; ++n) {
      const f32* const v = s.at[n / 4][n / 2 % 2] + n % 2 * 4;
      own[strip][n][threadIdx.x] = {v[0], v[1], v[2], v[3]};
    }
  }
  cluster_barrier();
  for (int strip = blockIdx.x; has_rows && strip < kStrips; strip += SPLITS) {
    Result::Quads addends;
    result.load_residual(addends, strip);
    Strip total = {};
    FR_UNROLL for (int n = 0; n < kQuads * SPLITS; ++n) {
      const float4 v = *in_cluster(&own[strip][n % kQuads][threadIdx.x], n / kQuads);
      f32* const sum = total.at[n % kQuads / 4][n / 2 % 2] + n % 2 * 4;
      sum[0] += v.x, sum[1] += v.y, sum[2] += v.z, sum[3] += v.w;
    }
    result.write(total, addends, strip);
  }
  leave_cluster();
}

// The grid's axes are the splits and the workgroups that share the tiles. With splits, each tile
// has its own cluster.
extern "C" __global__ void FR_CLUSTER __launch_bounds__(THREADS, 1)
    ENTRY(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
          const __grid_constant__ TensorMap up, const void* bias, const void* residual, void* out,
          int columns, int steps, int live_rows) {
  fr_launch_successors();
  const Work work = {(live_rows + ROWS - 1) / ROWS, (columns + COLUMNS - 1) / COLUMNS,
                     int(steps * blockIdx.x / SPLITS), int(steps * (blockIdx.x + 1) / SPLITS)};
  if (blockIdx.y >= work.tiles()) return fr_await_predecessors();
  if (threadIdx.x < STAGES) {
    const Stage stage = {threadIdx.x};
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(stage.full()));
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(stage.empty()),
                 "n"(4 * CONSUMERS));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  // The shuffle shows the compiler that a warp agrees, so descriptors stay in uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  // With three whole warpgroups, the producer's hands its registers to the consumers.
  if (warp >= 4 * CONSUMERS) {
    if (THREADS == 384) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == kConsumerThreads) produce(work, x, w, up);
    return;
  }
  if (THREADS == 384) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");

  Stage stage;
#pragma unroll 1
  for (int tile = blockIdx.y; tile < work.tiles(); tile += gridDim.y) {
    const auto [top, left] = work.corner(tile);
    const int bottom = min(live_rows, top + ROWS), right = min(columns, left + COLUMNS);
    const Result result = {bias, residual, out, top + 16 * warp, left, bottom, right, columns};
    result.prefetch_residual();
    fr_await_predecessors();
    Sums sums;
    multiply(sums, stage, work.end_step - work.first_step, warp / 4);
    if constexpr (SPLITS > 1) return write_shared_tile(sums, result);
    if (result.top < bottom) write_tile(sums, result);
  }
}
