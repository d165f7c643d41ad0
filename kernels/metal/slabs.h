// The steps on tiles that pass elements between SIMD groups: products and transposes. They go
// through one scratch array in threadgroup memory, a slab at a time. This follows fragments.h.
//
// With FR_TENSOR_OPS a product uses `matmul2d`, and otherwise `simdgroup_matrix`.

// A rectangle of a tile, in threadgroup memory. The padding spreads a column over the banks.
// `Slab` in _compile/emit/metal/plan.py has the same size.
template <class T, int Rows, int Columns>
struct FrSlab {
  enum : int { kStride = Columns == 1 ? 1 : Columns + 16 / sizeof(T) };
  threadgroup T* at;
  i32 top, left;  // in the tile
};

FR_INLINE void fr_slab_barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

// An element as a matrix instruction takes it. A u16 holds the bits of a float.
template <class To>
struct FrOperand {
  template <class T>
  static To from(T x) {
    return To(x);
  }
};

template <>
struct FrOperand<half> {
  static half from(u16 bits) { return as_type<half>(bits); }
  static half from(i8 x) { return half(x); }
};

template <>
struct FrOperand<bfloat> {
  static bfloat from(u16 bits) { return as_type<bfloat>(bits); }
};

// Fills a slab from the fragments of its tile.
template <class To, int Rows, int Columns, class T, int M, int N>
FR_INLINE void fr_stage(FrSlab<To, Rows, Columns> slab, thread const FrTile<T, M, N>& tile,
                        thread const FrPlace& place) {
  typedef FrTile<T, M, N> Tile;
  FR_FOR(i, Tile::kRows) {
    const i32 row = place.row<M>(i) - slab.top;
    if (!place.owns_row<M>(i) || !place.owns_columns<N>()) continue;
    if (Rows < M && u32(row) >= u32(Rows)) continue;
    FR_FOR(j, Tile::kColumns) {
      // A slab's columns are whole groups of 16, and a lane has 4 slots in each group.
      if (Columns < N && u32(j / 4 * 16 - slab.left) >= u32(Columns)) continue;
      const i32 at = row * FrSlab<To, Rows, Columns>::kStride + place.column<N>(j) - slab.left;
      slab.at[at] = FrOperand<To>::from(tile.at[i][j]);
    }
  }
}

// Fills a slab from a source. Consecutive threads take consecutive runs.
template <class To, int Rows, int Columns, class Source>
FR_INLINE void fr_stage(FrSlab<To, Rows, Columns> slab, thread const Source& source,
                        thread const FrPlace& place) {
  typedef decltype(source.window.top) Index;
  constexpr int kStride = FrSlab<To, Rows, Columns>::kStride, kCount = Rows * Columns;
  constexpr int kBusy = kCount >= 16 * FR_THREADS ? 16 : kCount >= 8 * FR_THREADS ? 8 : 4;
  constexpr int kRun = kBusy < Source::kWidest ? kBusy : Source::kWidest;
  const u32 self = u32(place.simd_group * 32 + place.lane);
  const Index top = source.window.top + Index(slab.top);
  if (fr_has_runs(source, slab.left + Columns)) {
    FR_FOR_STEP(first, kCount, FR_THREADS * kRun) {
      const u32 number = u32(first) + self * kRun, row = number / Columns,
                column = number % Columns;
      if (first + FR_THREADS * kRun > kCount && number >= kCount) continue;
      const auto run = fr_read_run<kRun>(source, top + row, slab.left + i32(column));
      threadgroup To* to = slab.at + (row * kStride + column);
      FR_FOR(e, kRun) to[e] = FrOperand<To>::from(run.at[e]);
    }
    return;
  }
  for (u32 number = self; number < kCount; number += FR_THREADS) {
    const u32 row = number / Columns, column = number % Columns;
    slab.at[row * kStride + column] =
        FrOperand<To>::from(fr_read_one(source, top + row, slab.left + i32(column)));
  }
}

// A slab is Rows x Columns of `source`.
template <int Rows, int Columns, class T, int M, int N>
FR_INLINE void fr_tile_transpose(thread FrTile<T, N, M>& result,
                                 thread const FrTile<T, M, N>& source, threadgroup u64* scratch,
                                 thread const FrPlace& place) {
  typedef FrTile<T, N, M> Result;
  typedef FrSlab<T, Rows, Columns> Slab;
  for (i32 number = 0; number < M / Rows * (N / Columns); ++number) {
    const Slab slab = {reinterpret_cast<threadgroup T*>(scratch), number % (M / Rows) * Rows,
                       number / (M / Rows) * Columns};
    fr_slab_barrier();
    fr_stage(slab, source, place);
    fr_slab_barrier();
    FR_FOR(i, Result::kRows) {
      const i32 column = place.row<N>(i) - slab.left;
      if (Columns < N && u32(column) >= u32(Columns)) continue;
      FR_FOR(j, Result::kColumns) {
        if (Rows < M && u32(j / 4 * 16 - slab.top) >= u32(Rows)) continue;
        result.at[i][j] = slab.at[(place.column<M>(j) - slab.top) * Slab::kStride + column];
      }
    }
  }
}

// Each `fr_multiply` adds to `sums` the product of the matching columns of `a` and a slab of the
// right operand. The slab is (N, K) if Transposed, and otherwise (K, N).

#if FR_TENSOR_OPS

// Each SIMD group multiplies 16 x 16 by 16 x 32 on its own: only then may the left operand be in
// registers. In a cooperative tensor, each 16 columns take 8 slots: a run of each of two rows.
template <bool Transposed, class Sum, class T, int M, int N, int K, class Operand, int Rows,
          int Columns>
FR_INLINE void fr_multiply(thread FrTile<Sum, M, N>& sums, thread const FrTile<T, M, K>& a,
                           FrSlab<Operand, Rows, Columns> slab) {
  using mpp::tensor_ops::matmul2d_descriptor;
  typedef metal::dextents<i32, 2> Extents;  // innermost first
  typedef metal::tensor<threadgroup Operand, Extents, metal::tensor_inline> Right;
  constexpr int kDepth = Transposed ? Columns : Rows, kWidth = Transposed ? Rows : Columns;
  constexpr int kStride = FrSlab<Operand, Rows, Columns>::kStride, kSlots = FrTile<T, M, K>::kRows;
  const int first_k = (Transposed ? slab.left : slab.top) / 4;
  const int first_n = (Transposed ? slab.top : slab.left) / 4;
  const metal::array<i32, 2> strides = {1, kStride};

  constexpr auto descriptor = matmul2d_descriptor(16, 32, 16, false, Transposed, false,
                                                  matmul2d_descriptor::mode::multiply_accumulate);
  mpp::tensor_ops::matmul2d<descriptor, metal::execution_simdgroup> product;
  auto left = product.template get_left_input_cooperative_tensor<Operand, Operand, Sum>();
  typedef metal::remove_addrspace_t<decltype(left)> Left;
  FR_FOR_STEP(i, kSlots, 2) FR_FOR_STEP(n, kWidth, 32) {
    const int width = kWidth - n < 32 ? 16 : 32, j = first_n + n / 4;
    auto held = product.template get_destination_cooperative_tensor<Left, Right, Sum>();
    FR_FOR(s, 16) held[s] = s < width / 2 ? sums.at[i + s / 4 % 2][j + s / 8 * 4 + s % 4] : Sum(0);
    FR_FOR_STEP(k, kDepth, 16) {
      FR_FOR(s, 8) left[s] = FrOperand<Operand>::from(a.at[i + s / 4][first_k + k / 4 + s % 4]);
      Right right(slab.at + (Transposed ? n * kStride + k : k * kStride + n),
                  Transposed ? Extents(16, width) : Extents(width, 16), strides);
      product.run(left, right, held);
    }
    FR_FOR(s, 16) {
      if (s < width / 2) sums.at[i + s / 4 % 2][j + s / 8 * 4 + s % 4] = held[s];
    }
  }
}

#else

// There are no integer matrices, so i8 operands are f16s, and each slab's f32 sums start from 0.
// They are exact, since 256 products of i8s stay below 2^24.
FR_INLINE f32 fr_first_sum(f32 sum) { return sum; }
FR_INLINE f32 fr_first_sum(i32) { return 0.0f; }
FR_INLINE f32 fr_last_sum(f32, f32 sum) { return sum; }
FR_INLINE i32 fr_last_sum(i32 before, f32 sum) { return FrAdd::of(before, i32(sum)); }

// A lane's run is its two elements of an 8 x 8 matrix.
template <bool Transposed, class Sum, class T, int M, int N, int K, class Operand, int Rows,
          int Columns>
FR_INLINE void fr_multiply(thread FrTile<Sum, M, N>& sums, thread const FrTile<T, M, K>& a,
                           FrSlab<Operand, Rows, Columns> slab) {
  constexpr int kDepth = Transposed ? Columns : Rows, kBlocks = (Transposed ? Rows : Columns) / 8;
  constexpr int kStride = FrSlab<Operand, Rows, Columns>::kStride, kSlots = FrTile<T, M, K>::kRows;
  const int first_k = (Transposed ? slab.left : slab.top) / 4;
  const int first_n = (Transposed ? slab.top : slab.left) / 4;

  metal::simdgroup_matrix<f32, 8, 8> held[kSlots][kBlocks];
  FR_FOR(i, kSlots) FR_FOR(n, kBlocks) FR_FOR(e, 2) {
    held[i][n].thread_elements()[e] = fr_first_sum(sums.at[i][first_n + 2 * n + e]);
  }
  FR_FOR_STEP(k, kDepth, 8) {
    metal::simdgroup_matrix<Operand, 8, 8> left[kSlots], right;
    FR_FOR(i, kSlots) FR_FOR(e, 2) {
      left[i].thread_elements()[e] = FrOperand<Operand>::from(a.at[i][first_k + k / 4 + e]);
    }
    FR_FOR(n, kBlocks) {
      const int corner = Transposed ? 8 * n * kStride + k : k * kStride + 8 * n;
      metal::simdgroup_load(right, slab.at + corner, kStride, ulong2(0, 0), Transposed);
      FR_FOR(i, kSlots) {
        metal::simdgroup_multiply_accumulate(held[i][n], left[i], right, held[i][n]);
      }
    }
  }
  FR_FOR(i, kSlots) FR_FOR(n, kBlocks) FR_FOR(e, 2) {
    const int j = first_n + 2 * n + e;
    sums.at[i][j] = fr_last_sum(sums.at[i][j], f32(held[i][n].thread_elements()[e]));
  }
}

#endif

// sums += a @ b, where `b` is a tile or a source, and a slab is Rows x Columns of `b`. If IsStaged,
// the scratch array holds all of `b` already.
template <class Operand, bool Transposed, int Rows, int Columns, bool IsStaged, class Sum, class T,
          int M, int N, int K, class Right>
FR_INLINE void fr_tile_dot(thread FrTile<Sum, M, N>& sums, thread const FrTile<T, M, K>& a,
                           thread const Right& b, threadgroup u64* scratch,
                           thread const FrPlace& place) {
  threadgroup Operand* const at = reinterpret_cast<threadgroup Operand*>(scratch);
  FR_FOR_STEP(top, Transposed ? N : K, Rows) FR_FOR_STEP(left, Transposed ? K : N, Columns) {
    const FrSlab<Operand, Rows, Columns> slab = {at, top, left};
    if (!IsStaged) {
      fr_slab_barrier();
      fr_stage(slab, b, place);
      fr_slab_barrier();
    }
    // A SIMD group with no band only helps to stage. Nothing reads what it holds.
    if (place.owns_row<M>(0)) fr_multiply<Transposed>(sums, a, slab);
  }
}
