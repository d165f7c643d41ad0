// Computes a tile of a product of any types on the tensor cores of sm_80 and later, as accurately
// as f32 arithmetic would.
//
// Each operand is split into bf16 terms that add up to it exactly: three for an f32, two for an
// f16, and one for a bf16 or a quantized code. The tensor cores sum only one block of 32 elements
// at a time. That sum is then scaled and added in f32. For two i8 operands a block's sum is exact,
// and is added as an integer.

constexpr int kThreads = 128, kTileRows = 64, kTileColumns = 64, kSums = 32;
constexpr int kResident = 3;            // workgroups per multiprocessor; it limits their registers
constexpr int kPitch = kBlock / 2 + 4;  // words in a row of a tile, padded against bank conflicts

__device__ constexpr int terms_of(int format) { return format == F32 ? 3 : format == F16 ? 2 : 1; }

// Sixteen elements of one row, on their way from global to shared memory.
template <int Format>
struct Piece {
  static constexpr int kWords = bits_of(Format) / 2, kTerms = terms_of(Format);
  FrVector<u32, kWords> words;

  // Loads the piece at `index`. Elements past the first `count` are not read, and become zero.
  __device__ __forceinline__ void fetch(const void* array, i64 index, int count) {
    const u8* p = address_of<Format>(array, index);
    if (count >= 16 && reinterpret_cast<u64>(p) % alignof(decltype(words)) == 0) {
      words = *reinterpret_cast<const decltype(words)*>(p);
      return;
    }
    words = {};
    const int size = min(count, 16) * bits_of(Format) / 8;
    UNROLL for (int i = 0; i < 4 * kWords; ++i) {
      if (i < size) words.at[i / 4] |= u32(p[i]) << i % 4 * 8;
    }
  }

  // Splits the elements into their bf16 terms, and stores each term in its own tile.
  __device__ __forceinline__ void cut(u32 (&tile)[kTerms][64][kPitch]) const {
    UNROLL for (int e = 0; e < 16; e += 2) {
      f32 rest[] = {element<Format>(words.at, e), element<Format>(words.at, e + 1)};
      UNROLL for (int term = 0; term < kTerms; ++term) {
        tile[term][threadIdx.x / 2][threadIdx.x % 2 * 8 + e / 2] =
            __byte_perm(fr_to_bits(rest[0]), fr_to_bits(rest[1]), 0x7632);
        UNROLL for (f32& value : rest) {
          const f32 taken = fr_from_bits(fr_to_bits(value) & 0xffff0000);
          value = value == taken ? 0 : value - taken;  // an infinity leaves nothing, not NaN
        }
      }
    }
  }
};

// Adds to `sums` the product of 16 rows and 8 columns over 16 elements. `a` and `b` point at this
// lane's first word of each operand.
FR_INLINE void mma(f32 (&sums)[4], const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[8 * kPitch]), "r"(a[4]), "r"(a[8 * kPitch + 4]), "r"(b[0]), "r"(b[4]));
}

// The row and column in the tile of a thread's sum `i`. A warp computes 32 x 32 of the tile, as 2 x
// 4 fragments of 16 x 8.
FR_INLINE int row_of(int i) {
  return threadIdx.x / 64 * 32 + (i & 16) + threadIdx.x % 32 / 4 + (i & 2) * 4;
}
FR_INLINE int column_of(int i) {
  return (threadIdx.x & 32) + i % 16 / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
}

FR_INLINE void multiply(Sum (&sums)[kSums], const void* x, const void* data, const void* scales,
                        int rows, int columns, int depth, int top, int left) {
  __shared__ u32 x_tile[terms_of(X)][kTileRows][kPitch], w_tile[terms_of(W)][kTileColumns][kPitch];
  __shared__ f32 tile_scales[kTileColumns];
  const int line = threadIdx.x / 2, offset = threadIdx.x % 2 * 16, pair = threadIdx.x % 4;
  const i64 x_start = i64(min(top + line, rows - 1)) * depth + offset;
  const i64 w_start = i64(min(left + line, columns - 1)) * depth + offset;

  Piece<X> x_piece;
  Piece<W> w_piece;
  u32 scale = 0;
  const auto fetch = [&](int k) {
    x_piece.fetch(x, x_start + k, depth - k - offset);
    w_piece.fetch(data, w_start + k, depth - k - offset);
    if (kScaled && k < depth) scale = load_scale(scales, (w_start + k) / kBlock);
  };

  [[maybe_unused]] f32 totals[kSums] = {};  // where `carry` moves float `sums`
  fetch(0);
  for (int k = 0; k < depth; k += kBlock) {
    __syncthreads();
    x_piece.cut(x_tile);
    w_piece.cut(w_tile);
    if (kScaled && !offset) tile_scales[line] = decode_scale(scale);
    __syncthreads();
    fetch(k + kBlock);

    UNROLL for (int i = 0; i < kSums; i += 4) {
      // The column whose weights this lane passes to the mma.
      const int column = column_of(i) - 2 * pair + threadIdx.x % 32 / 4;
      f32 block[4] = {};
      // The order of a product of two terms is the sum of their indices, and each order is about
      // 2^8 times smaller than the one before. The smallest are added first. Orders above 2 are
      // below an f32's precision, and are left out.
      UNROLL for (int order = 2; order >= 0; --order) {
        UNROLL for (int term = 0; term <= order; ++term) {
          if (term >= terms_of(X) || order - term >= terms_of(W)) continue;
          const u32 *a = &x_tile[term][row_of(i)][pair], *b = &w_tile[order - term][column][pair];
          mma(block, a, b);
          mma(block, a + 8, b + 8);
        }
      }
      UNROLL for (int e = 0; e < 4; ++e) {
        sums[i + e] += Sum(kScaled ? block[e] * tile_scales[column_of(i + e)] : block[e]);
      }
    }
#if X != INT8
    if ((k + kBlock) % (kRun * kBlock) == 0) {
      UNROLL for (int i = 0; i < kSums; ++i) carry(totals[i], sums[i]);
    }
#endif
  }
#if X != INT8
  UNROLL for (int i = 0; i < kSums; ++i) sums[i] += totals[i];
#endif
}
