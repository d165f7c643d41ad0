// A few rows of 16-bit activations times quantized weights, on the tensor cores.
//
// Tiles scale and round each weight, which takes longer than reading it. Here the tensor cores
// multiply a block's bare codes, which 16 bits hold exactly, and the block's sum is scaled instead.
//
// A workgroup takes STRIPS strips of 16 rows from each matrix, and all of x. Its warps take turns
// along K, in steps of 64 bytes of each row. A warp copies its next step while it multiplies the
// current one, and meets the other warps only at the end, to add up their sums in order.
//
// Options: the types X, W, BIAS, RESIDUAL and OUT; BIASED, GATED and ADDS (a residual); the
// function ACTIVATION; DEPTH, the length of a row; THREADS and STRIPS; and OCTETS, the groups of 8
// rows that hold x. x and the weights start on a multiple of 16 bytes, and dynamic shared memory
// has SHARED_BYTES.

constexpr FrFormat kFormat = W == INT4 ? kFrInt4 : W == INT8 ? kFrInt8 : kFrFp8;
constexpr FrHalf kHalf = X == F16 ? kFrF16 : kFrBf16;
constexpr int kStrips = STRIPS * kMatrices, kColumns = 16 * STRIPS;  // of the result
constexpr int kBlocks = DEPTH / kBlock, kBlockBytes = kBlock * bits_of(W) / 8;
constexpr int kStepBytes = 64, kStepBlocks = kStepBytes / kBlockBytes;

// A warp has two slots for steps in shared memory, and in the end keeps its sums there. Both
// pitches are padded against bank conflicts.
constexpr int kPitch = kStepBytes + kBlockBytes, kSumPitch = 16 * kStrips + 4;
constexpr int kSlotBytes = 16 * kStrips * kPitch, kWarpBytes = 2 * kSlotBytes;
static_assert(kWarps * kWarpBytes == SHARED_BYTES, "the planner must give every slot its room");
static_assert(8 * OCTETS * kSumPitch * sizeof(f32) <= kWarpBytes, "the sums must fit the slots");

// A row past `columns` or `rows` repeats the last one, and its sums are never stored.
struct Operands {
  Matrix matrices[2];
  const FrVector<u32, 4>* x;
  int columns, rows;
};

// What a lane holds of a step. The step's codes are in a slot.
struct Step {
  FrVector<u32, 4> x[kStepBlocks][OCTETS];
  u32 scales[kStrips][2];  // for the lane's two rows of a strip, and the block of its quarter
};

FR_INLINE bool has_block(int block) { return kBlocks % kStepBlocks == 0 || block < kBlocks; }

// Starts to load the step that begins with the block `first`.
FR_INLINE void load_step(Step& step, u32 slot, const Operands& operands, int first) {
  const int byte = 16 * lane_quarter(), scaled_block = first + lane_quarter() % kStepBlocks;
  FR_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
    const Matrix& matrix = operands.matrices[strip / STRIPS];
    FR_UNROLL for (int half = 0; half < 2; ++half) {
      const int within = 8 * half + lane_row();
      const u32 row = min(strip % STRIPS * 16 + within, operands.columns - 1);
      const u32 offset = (row * kBlocks + first) * kBlockBytes + byte;
      fr_copy_async<16>(slot + (16 * strip + within) * kPitch + byte,
                        __cvta_generic_to_global(matrix.data) + offset,
                        has_block(first + byte / kBlockBytes));
      if (has_block(scaled_block)) {
        step.scales[strip][half] = load_scale(matrix.scales, row * kBlocks + scaled_block);
      }
    }
  }
  fr_commit_copies();
  FR_UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    const u32 row = min(8 * octet + lane_row(), operands.rows - 1);
    const auto* const x = operands.x + (row * kBlocks + first) * 4 + lane_quarter();
    FR_UNROLL for (int b = 0; b < kStepBlocks; ++b) {
      if (has_block(first + b)) step.x[b][octet] = x[4 * b];
    }
  }
}

// The order of a sum's terms is free, so a lane takes a consecutive quarter of each block. These
// are those 8 terms as pairs. Each pair has the codes that lie 16 bits apart, which decode
// together.
struct Quarter {
  u32 pairs[4];
};

constexpr u32 kFp8Factor = X == F16 ? 0x5c005c00 : 0x7b807b80;  // pairs of 2^8 or 2^120

FR_INLINE Quarter decode_quarter(u32 address) {
  const auto words = fr_shared<FrVector<u32, bits_of(W) / 4>>(address);
  constexpr int kPerWord = 16 / bits_of(W);  // pairs
  Quarter codes;
  FR_UNROLL for (int n = 0; n < 4; ++n) {
    const u32 bits = words.at[n / kPerWord] >> n % kPerWord * bits_of(W);
    u32& pair = codes.pairs[n] = fr_codes_as<kFormat, kHalf>(bits);
    if (W == FP8) pair = fr_fma_pair<kHalf>(pair, kFp8Factor);
  }
  return codes;
}

// Pairs x as `decode_quarter` pairs the codes: 4 apart for INT4, and otherwise 2 apart.
FR_INLINE Quarter pair_like_codes(FrVector<u32, 4> x) {
  Quarter paired;
  FR_UNROLL for (int n = 0; n < 4; ++n) {
    const int word = W == INT4 ? n / 2 : n / 2 * 2, partner = word + (W == INT4 ? 2 : 1);
    paired.pairs[n] = __byte_perm(x.at[word], x.at[partner], n % 2 ? 0x7632 : 0x5410);
  }
  return paired;
}

// sums[strip][half][octet][n] is for the lane's row in that half of the strip, and for the row
// `2 * lane_quarter() + n` in that octet of x.
using Sums = f32[kStrips][2][OCTETS][2];

FR_INLINE void multiply_step(Sums& sums, const Step& step, u32 slot, int first) {
  FR_UNROLL for (int b = 0; b < kStepBlocks; ++b) {
    if (!has_block(first + b)) break;
    FR_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      const u32 row = slot + (16 * strip + lane_row()) * kPitch;
      const u32 address = row + b * kBlockBytes + lane_quarter() * (kBlockBytes / 4);
      const Quarter upper = decode_quarter(address), lower = decode_quarter(address + 8 * kPitch);
      f32 scales[2];
      FR_UNROLL for (int half = 0; half < 2; ++half) {
        scales[half] = __shfl_sync(~0u, decode_scale(step.scales[strip][half]), b, 4);
      }
      FR_UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        const Quarter x = pair_like_codes(step.x[b][octet]);
        f32 dots[2][2] = {};
        FR_UNROLL for (int n = 0; n < 4; n += 2) {
          const FrBlock16 codes = {
              {upper.pairs[n], lower.pairs[n], upper.pairs[n + 1], lower.pairs[n + 1]}};
          constexpr FrOperands kType = X == F16 ? kFrOfF16 : kFrOfBf16;
          fr_mma_step<kType>(dots[0], dots[1], codes, x.pairs[n], x.pairs[n + 1]);
        }
        FR_UNROLL for (int n = 0; n < 4; ++n) {
          f32& sum = sums[strip][n / 2][octet][n % 2];
          sum = fmaf(dots[n / 2][n % 2], scales[n / 2], sum);
        }
      }
    }
  }
}

// A warp's sum for a row of x and a row of the workgroup's strips.
FR_INLINE f32& warp_sum(int warp, int row, int column) {
  return reinterpret_cast<f32*>(fr_dynamic_shared + warp * kWarpBytes)[row * kSumPitch + column];
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    ENTRY(const void* x, const void* data, const void* scales, const void* up_data,
          const void* up_scales, const void* bias, const void* residual, void* out, int columns,
          int prefetch_rows, int live) {
  const int begin = blockIdx.x * kColumns, count = min(kColumns, columns - begin);
  const Operands operands = {{from_row(data, scales, begin), from_row(up_data, up_scales, begin)},
                             static_cast<const FrVector<u32, 4>*>(x),
                             count,
                             live};
  prefetch_weights(operands.matrices, 0, live ? min(prefetch_rows, count) : 0);
  fr_await_predecessors();
  if (!live) return;

  const int warp = threadIdx.x / 32;
  const u32 slots = fr_shared_address(fr_dynamic_shared) + warp * kWarpBytes;
  Sums sums = {};
  Step next = {};
  int first = warp * kStepBlocks;
  if (first < kBlocks) load_step(next, slots, operands, first);
#pragma unroll 1
  for (u32 slot = 0; first < kBlocks; first += kWarps * kStepBlocks, slot = kSlotBytes - slot) {
    fr_await_copies<0>();
    __syncwarp();
    const Step current = next;
    const int later = first + kWarps * kStepBlocks;
    if (later < kBlocks) load_step(next, slots + kSlotBytes - slot, operands, later);
    multiply_step(sums, current, slots + slot, first);
  }

  __syncwarp();
  FR_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
    FR_UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      FR_UNROLL for (int n = 0; n < 4; ++n) {
        const int row = 8 * octet + 2 * lane_quarter() + n % 2;
        const int column = 16 * strip + n / 2 * 8 + lane_row();
        warp_sum(warp, row, column) = sums[strip][n / 2][octet][n % 2];
      }
    }
  }
  __syncthreads();

  const int column = threadIdx.x % kColumns;
  static_assert(THREADS % kColumns == 0, "a thread finishes elements of one column");
  if (column >= count) return;
  const f32 offset = BIASED ? load<BIAS>(bias, begin + column) : 0;
  for (int row = threadIdx.x / kColumns; row < live; row += THREADS / kColumns) {
    const i64 at = i64(row) * columns + begin + column;
    const f32 addend = ADDS ? load<RESIDUAL>(residual, at) : 0;
    f32 totals[2] = {};
    FR_UNROLL for (int m = 0; m < kMatrices; ++m) {
      FR_UNROLL for (int w = 0; w < kWarps; ++w) totals[m] +=
          warp_sum(w, row, m * kColumns + column);
    }
    store<OUT>(out, at, finished(totals, offset, addend));
  }
}
