// Tiles in registers and in shared memory, for sm_80 and later.
//
// The emitter first defines FR_THREADS (in a workgroup), FR_THREAD (this one's number) and the
// types FrIndex, FrUnsigned and FrOffset. It also places every barrier: no function here has one,
// but `fr_fence`. _compile/emit/fragments.py describes the layout in registers, and
// ir/_tiles/steps.py each step.

#define FR_METHOD __device__ __forceinline__

// The same memory as fr_dynamic_shared. A swizzle repeats every 1,024 bytes of address.
extern __shared__ __align__(1024) u8 fr_aligned_shared[];

// Fragments

constexpr int kFrWarps = FR_THREADS / 32;

FR_INLINE u32 fr_thread() { return FR_THREAD; }

// The band of 16 rows that this warp has as its `n`th, in a tile of M rows.
template <int M>
FR_INLINE u32 fr_band(int n) {
  const u32 band = n * kFrWarps + fr_thread() / 32;
  return M / 16 % kFrWarps ? band % ((M + 15) / 16) : band;
}

template <int M>
FR_INLINE i32 fr_tile_row(int slot) {
  return M == 1 ? 0 : fr_band<M>(slot / 2) * 16 + slot % 2 * 8 + fr_thread() % 32 / 4;
}

template <int N>
FR_INLINE i32 fr_tile_column(int slot) {
  return N == 1 ? 0 : slot / 2 * 8 + fr_thread() % 4 * 2 + slot % 2;
}

// Whether this thread is the one that stores a row slot, of all the threads that hold it.
template <int M, int N>
FR_INLINE bool fr_owns(int slot) {
  if (N == 1 && fr_thread() % 4) return false;
  if (M == 1) return fr_thread() < 4;
  return M / 16 % kFrWarps == 0 || slot / 2 * kFrWarps + fr_thread() / 32 < M / 16;
}

#define FR_FRAGMENT_SHAPE                                      \
  static constexpr int kM = M, kN = N, kColumns = (N + 3) / 4; \
  static constexpr int kRows = M == 1 ? 1 : (M / 16 + kFrWarps - 1) / kFrWarps * 2
#define FR_EACH_ROW(Fragment) FR_UNROLL for (int i = 0; i < Fragment::kRows; ++i)
#define FR_EACH_SLOT(Fragment, step) \
  FR_EACH_ROW(Fragment) FR_UNROLL for (int j = 0; j < Fragment::kColumns; j += step)

// A thread's part of a tile of M x N, with each element in its carrier type T.
template <class T, int M, int N>
struct FrFragment {
  FR_FRAGMENT_SHAPE;
  using Carrier = T;
  static constexpr bool kHalves = false, kPacked = false;
  T at[kRows][kColumns];

  FR_METHOD T get(int i, int j) const { return at[i][j]; }
  FR_METHOD void set(int i, int j, T x) { at[i][j] = x; }
};

// The same for f16 or bf16, two to a register, which is how a matrix instruction takes them.
template <int M, int N>
struct FrHalves {
  FR_FRAGMENT_SHAPE;
  using Carrier = u32;
  static constexpr bool kHalves = true, kPacked = N > 1;
  u32 pairs[kRows][(kColumns + 1) / 2];

  FR_METHOD u32 get(int i, int j) const { return pairs[i][j / 2] >> j % 2 * 16 & 0xffff; }
  FR_METHOD void set(int i, int j, u32 x) {
    u32& pair = pairs[i][j / 2];
    pair = j % 2 ? (pair & 0xffff) | x << 16 : (pair & 0xffff0000) | x;
  }
};

template <FrHalf Half, int M, int N>
FR_INLINE void fr_round(FrHalves<M, N>& result, const FrFragment<f32, M, N>& x) {
  using Result = FrHalves<M, N>;
  FR_EACH_SLOT(Result, 2) {
    result.pairs[i][j / 2] = fr_round_pair<Half>(x.at[i][j], x.at[i][j + (N > 1)]);
  }
}

struct FrAdd {
  template <class T>
  FR_METHOD static T of(T a, T b) {
    return T(u64(a) + u64(b));  // signed overflow is undefined
  }
  FR_METHOD static f32 of(f32 a, f32 b) { return a + b; }
};

#define FR_EXTREMUM(Name, name, comparison)                 \
  struct Name {                                             \
    template <class T>                                      \
    FR_METHOD static T of(T a, T b) {                       \
      return a comparison b ? a : b;                        \
    }                                                       \
    FR_METHOD static f32 of(f32 a, f32 b) {                 \
      asm(#name ".NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); \
      return a;                                             \
    }                                                       \
  }
FR_EXTREMUM(FrMax, max, >);
FR_EXTREMUM(FrMin, min, <);

template <class Combine, class Result, class Source>
FR_INLINE void fr_reduce(Result& result, const Source& x) {
  FR_EACH_ROW(Source) {
    // Two chains, to halve the latency.
    auto even = x.at[i][0], odd = x.at[i][1];
    FR_UNROLL for (int j = 2; j < Source::kColumns; j += 2) {
      even = Combine::of(even, x.at[i][j]);
      odd = Combine::of(odd, x.at[i][j + 1]);
    }
    auto total = Combine::of(even, odd);
    total = Combine::of(total, __shfl_xor_sync(~0u, total, 1));
    result.at[i][0] = Combine::of(total, __shfl_xor_sync(~0u, total, 2));
  }
}

// Windows

// Where a tile lies in a matrix. `top` is unused if a tile gives the row numbers.
template <class T, bool InShared = false>
struct FrWindow {
  u64 matrix;
  FrOffset row_stride, column_stride;
  FrIndex top, left, rows, columns;

  FR_METHOD FrIndex row(i32 r) const { return FrIndex(u64(top) + r); }
  FR_METHOD FrIndex column(i32 c) const { return FrIndex(u64(left) + c); }
  FR_METHOD bool has_row(FrIndex r) const { return FrUnsigned(r) < FrUnsigned(rows); }
  FR_METHOD bool has_column(FrIndex c) const { return FrUnsigned(c) < FrUnsigned(columns); }
  FR_METHOD bool has(FrIndex r, FrIndex c) const { return has_row(r) && has_column(c); }
  FR_METHOD u64 address(FrIndex r, FrIndex c) const {
    return matrix + (i64(r) * row_stride + i64(c) * column_stride) * sizeof(T);
  }
  template <class As = T>
  FR_METHOD As& at(FrIndex r, FrIndex c) const {
    return InShared ? fr_shared<As>(u32(address(r, c))) : *fr_global<As>(address(r, c));
  }

  // The same window on a plane that has one element for each 2^shift of these.
  FR_METHOD FrWindow narrowed(int shift) const {
    return {
        matrix, row_stride, column_stride, top, left >> shift, rows, ((columns - 1) >> shift) + 1};
  }

  // Whether the matrix's rows end in a part of a unit, within n columns from `left`.
  FR_METHOD bool is_ragged(u32 unit, i32 n) const {
    return u32(columns) * sizeof(T) % unit && left > columns - n;
  }

  // Whether the rows divide into aligned units of so many bytes, one of which starts at `left`.
  FR_METHOD bool is_aligned(u32 unit) const {
    const u32 starts = u32(matrix) | u32(row_stride | left) * u32(sizeof(T));
    return column_stride == 1 && starts % unit == 0;
  }
};

// The row numbers of a window that is not gathered, in the form of a fragment.
template <int M, class Window>
FR_INLINE FrFragment<FrIndex, M, 1> fr_rows_of(Window window) {
  using Rows = FrFragment<FrIndex, M, 1>;
  Rows rows;
  FR_EACH_ROW(Rows) rows.at[i][0] = window.row(fr_tile_row<M>(i));
  return rows;
}

template <class Fragment, class Window, class Rows>
FR_INLINE void fr_tile_load(Fragment& result, Window window, const Rows& rows,
                            typename Fragment::Carrier fill) {
  FR_EACH_SLOT(Fragment, 1) {
    const FrIndex row = rows.at[i][0], column = window.column(fr_tile_column<Fragment::kN>(j));
    result.set(i, j, window.has(row, column) ? window.at(row, column) : fill);
  }
}

template <class Fragment, class Window, class Rows>
FR_INLINE void fr_tile_store(const Fragment& x, Window window, const Rows& rows) {
  FR_EACH_SLOT(Fragment, 1) {
    const FrIndex row = rows.at[i][0], column = window.column(fr_tile_column<Fragment::kN>(j));
    const bool owns = fr_owns<Fragment::kM, Fragment::kN>(i);
    if (owns && window.has(row, column)) window.at(row, column) = x.get(i, j);
  }
}

// Tiles in shared memory

// M x N elements of T, in panels of up to 128 bytes of each row. Within a panel the 16-byte chunks
// are swizzled as wgmma expects, so eight rows of one column lie in different banks.
template <class T, int M, int N>
struct FrStaged {
  using Element = T;
  static constexpr int kM = M, kN = N, kRowBytes = N * sizeof(T);
  static constexpr int kPanel = kRowBytes % 128 ? kRowBytes & -kRowBytes : 128;
  static constexpr int kUnit = kPanel < 16 ? kPanel : 16;  // the widest copy
  static constexpr int kPitch = kPanel < 16 ? kRowBytes : kPanel;
  u32 base;

  FR_METHOD u32 at(u32 row, u32 byte) const {
    const u32 swizzle = kPanel < 32 ? 0 : row / (128 / kPanel) % (kPanel / 16 + (kPanel < 16)) * 16;
    return base + byte / kPitch * (M * kPitch) + row * kPitch + (byte % kPitch ^ swizzle);
  }
  FR_METHOD u32 element(u32 row, u32 column) const { return at(row, column * u32(sizeof(T))); }
};

// Finds a fragment's slots in a staged tile, which with `Transposed` is the fragment's transpose.
// Only the swizzle depends on both the thread and the slot, and the rest is found once.
template <bool Transposed, class Staged, class Fragment>
struct FrSlots {
  using T = typename Staged::Element;
  static constexpr bool kInPairs = !Transposed && Fragment::kN > 1;
  Staged staged;
  u32 row;

  FR_METHOD FrSlots(Staged staged, int i) : staged(staged), row(fr_tile_row<Fragment::kM>(i)) {}
  FR_METHOD u32 operator[](int j) const {
    if constexpr (Transposed) {
      const u32 first = staged.element(fr_tile_column<Fragment::kN>(j % 2), row);
      return first + j / 2 * 8 * Staged::kPitch;
    } else {
      constexpr int kPerPanel = (Staged::kPitch / sizeof(T) + 3) / 4;
      const u32 first = staged.element(row, fr_tile_column<Fragment::kN>(j % kPerPanel));
      return first + j / kPerPanel * Staged::kM * Staged::kPitch;
    }
  }
};

// The address that this lane gives to ldmatrix or stmatrix, for the 16 x 32 bytes from (row, byte).
template <class Staged>
FR_INLINE u32 fr_block_address(Staged staged, u32 row, u32 byte) {
  return staged.at(row + fr_thread() % 16, byte + (fr_thread() & 16));
}

template <bool Transposed, class Staged, class Fragment>
FR_INLINE void fr_stage(Staged staged, const Fragment& x) {
  using Slots = FrSlots<Transposed, Staged, Fragment>;
  using T = typename Staged::Element;
  constexpr int kM = Fragment::kM;
  if constexpr (__CUDA_ARCH__ >= 900 && Fragment::kPacked && kM > 1) {
    FR_UNROLL for (int i = 0; i < Fragment::kRows; i += 2) {
      if (!fr_owns<kM, 4>(i)) continue;
      const u32 row = 16 * fr_band<kM>(i / 2);
      FR_UNROLL for (int pair = 0; pair < Fragment::kColumns / 2; pair += 2) {
        const u32 *upper = x.pairs[i] + pair, *lower = x.pairs[i + 1] + pair;
        if constexpr (Transposed) {
          asm volatile(
              "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %3, %2, %4};" ::"r"(
                  fr_block_address(staged, 8 * pair, 2 * row)),
              "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]));
        } else {
          asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                           fr_block_address(staged, row, 16 * pair)),
                       "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]));
        }
      }
    }
  } else
    FR_EACH_ROW(Fragment) {
      if (!fr_owns<kM, Fragment::kN>(i)) continue;
      const Slots slots(staged, i);
      FR_UNROLL for (int j = 0; j < Fragment::kColumns; j += 1 + Slots::kInPairs) {
        if constexpr (!Slots::kInPairs) {
          fr_shared<T>(slots[j]) = T(x.get(i, j));
        } else if constexpr (Fragment::kPacked) {
          fr_shared<u32>(slots[j]) = x.pairs[i][j / 2];
        } else {
          fr_shared<FrVector<T, 2>>(slots[j]) = {{T(x.get(i, j)), T(x.get(i, j + 1))}};
        }
      }
    }
}

template <bool Transposed, class Staged, class Fragment>
FR_INLINE void fr_unstage(Fragment& result, Staged staged) {
  using Slots = FrSlots<Transposed, Staged, Fragment>;
  FR_EACH_ROW(Fragment) {
    const Slots slots(staged, i);
    FR_UNROLL for (int j = 0; j < Fragment::kColumns; j += 1 + Slots::kInPairs) {
      if constexpr (!Slots::kInPairs) {
        result.set(i, j, fr_shared<typename Staged::Element>(slots[j]));
      } else if constexpr (Fragment::kPacked) {
        result.pairs[i][j / 2] = fr_shared<u32>(slots[j]);
      } else {
        const auto pair = fr_shared<FrVector<typename Staged::Element, 2>>(slots[j]);
        result.set(i, j, pair.at[0]), result.set(i, j + 1, pair.at[1]);
      }
    }
  }
}
