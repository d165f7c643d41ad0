// Tiles in registers: where each element is, and how it moves to and from memory. Only a kernel
// with tiles includes this. _compile/emit/fragments.py gives the rule for the layout.
//
// The emitter first defines FR_SIMD_GROUPS, FR_BAND (the rows of a matrix instruction) and FR_RUN
// (how many consecutive columns a lane holds).
//
// Apple does not document which lane holds which element of a matrix instruction. `fr_place` has
// the layout that others have measured, and _runtime/tile_trial.py checks it on each GPU.

#define FR_THREADS (32 * FR_SIMD_GROUPS)

// The four lanes of a row differ in these two bits.
#define FR_NEAR_LANE 1
#define FR_FAR_LANE 8

// A thread's place in the workgroup, and so in every tile.
struct FrPlace {
  i32 simd_group, lane;
  i32 line;     // its row in each 8 rows
  i32 quarter;  // its run in each 4 runs

  // Whether row slot `slot` of a tile of M rows is the thread's own, and not a repeat of another's.
  template <int M>
  bool owns_row(int slot) const {
    if (M == 1) return simd_group == 0 && line == 0;
    return M % (FR_BAND * FR_SIMD_GROUPS) == 0 || band(slot) < M / FR_BAND;
  }

  template <int N>
  bool owns_columns() const {
    return N > 1 || quarter == 0;
  }

  template <int M>
  i32 row(int slot) const {
    if (M == 1) return 0;
    return (owns_row<M>(slot) ? band(slot) : 0) * FR_BAND + slot % (FR_BAND / 8) * 8 + line;
  }

  template <int N>
  i32 column(int slot) const {
    return N == 1 ? 0 : (slot / FR_RUN * 4 + quarter) * FR_RUN + slot % FR_RUN;
  }

  i32 band(int slot) const { return slot / (FR_BAND / 8) * FR_SIMD_GROUPS + simd_group; }
};

FR_INLINE FrPlace fr_place(i32 simd_group, i32 lane) {
  return {simd_group, lane, (lane >> 2 & 4) | (lane >> 1 & 3), (lane >> 2 & 2) | (lane & 1)};
}

// MSL gives a thread its ids only as the kernel's arguments, so these name the kernel's `place`.
#define fr_tile_row place.row
#define fr_tile_column place.column

// A thread's fragment of a tile of (M, N). T is the type that holds an element in memory.
template <class T, int M, int N>
struct FrTile {
  enum : int {
    kRows = M == 1 ? 1 : ((M - 1) / (FR_BAND * FR_SIMD_GROUPS) + 1) * (FR_BAND / 8),
    kColumns = (N + 3) / 4,
    kRun = N == 1 ? 1 : FR_RUN
  };
  T at[kRows][kColumns];
};

#define FR_FOR(i, count) FR_UNROLL for (int i = 0; i < (count); ++i)
#define FR_FOR_STEP(i, count, step) FR_UNROLL for (int i = 0; i < (count); i += (step))

// Windows

// `Window` of ir/_tiles/steps.py, for a `top` that is one number. Index is unsigned.
template <class Pointer, class Offset, class Index>
struct FrWindow {
  Pointer data;
  Offset offset, row_stride, column_stride;
  Index top, left, rows, columns;
};

// Only for an element inside the window, since another's address may overflow.
template <class Pointer, class Offset, class Index>
FR_INLINE Pointer fr_address(thread const FrWindow<Pointer, Offset, Index>& window, Index row,
                             Index column) {
  return window.data +
         (window.offset + Offset(row) * window.row_stride + Offset(column) * window.column_stride);
}

// Whether the tile's first `count` columns are all inside, and adjacent in memory.
template <class Pointer, class Offset, class Index>
FR_INLINE bool fr_is_whole(thread const FrWindow<Pointer, Offset, Index>& window, Index count) {
  return window.column_stride == 1 && window.left < window.columns &&
         window.columns - window.left >= count;
}

// The row of the array that a row slot goes to. `rows` is FrInOrder, or a tile of row numbers.
struct FrInOrder {};

template <int M, class Index>
FR_INLINE Index fr_array_row(Index top, FrInOrder, int slot, thread const FrPlace& place) {
  return top + Index(place.row<M>(slot));
}

template <int M, class Index, class T>
FR_INLINE Index fr_array_row(Index, thread const FrTile<T, M, 1>& rows, int slot,
                             thread const FrPlace&) {
  return Index(rows.at[slot][0]);
}

// Sources. Each kind has a `window`, and `kWidest`, the longest run that is
// worth reading at once. It also has these functions, where `column` counts from the tile's left:
//
//   fr_has_runs(source, count)            whether `fr_read_run` may read the first `count` columns
//   fr_read_run<N>(source, row, column)   N elements; N divides `column`, and is at most 16
//   fr_read_one(source, row, column)      any element

// An array of T. Each element, and `fill` too, goes through `Convert::of`.
template <class Window, class T, class Convert>
struct FrDense {
  enum : int { kWidest = 16 / sizeof(T) };
  Window window;
  T fill;
};

template <class T>
struct FrUnchanged {
  typedef T Element;
  static T of(T x) { return x; }
};

template <class Window, class T, class Convert>
FR_INLINE bool fr_has_runs(thread const FrDense<Window, T, Convert>& source, int count) {
  return fr_is_whole(source.window, decltype(Window::left)(count));
}

template <int Count, class Window, class T, class Convert, class Index>
FR_INLINE FrVector<typename Convert::Element, Count> fr_read_run(
    thread const FrDense<Window, T, Convert>& source, Index row, i32 column) {
  FrVector<T, Count> stored;
  if (row < source.window.rows) {
    const Index at = source.window.left + Index(column);
    stored = fr_load<Count>(fr_address(source.window, row, at), true);
  } else {
    FR_FOR(e, Count) stored.at[e] = source.fill;
  }
  FrVector<typename Convert::Element, Count> run;
  FR_FOR(e, Count) run.at[e] = Convert::of(stored.at[e]);
  return run;
}

template <class Window, class T, class Convert, class Index>
FR_INLINE typename Convert::Element fr_read_one(thread const FrDense<Window, T, Convert>& source,
                                                Index row, i32 column) {
  const Index at = source.window.left + Index(column);
  if (row >= source.window.rows || at >= source.window.columns) return Convert::of(source.fill);
  return Convert::of(*fr_address(source.window, row, at));
}

// The quantized formats, which docs/quantization.md gives. `odd` says which half of a byte.

struct FrInt8 {
  enum : int { kPerByte = 1 };
  static f32 code(i8 byte, bool) { return f32(byte); }
  static f32 scale(u16 bits) { return fr_half_to_float(bits); }
};

struct FrInt4 {
  enum : int { kPerByte = 2 };
  // Shifts and conversions from integers are slow on Apple's GPUs. So the code plus 8 becomes the
  // mantissa of an f16 in which the code's lowest bit is worth 1: of 64 or of 1024.
  static f32 code(u8 byte, bool odd) {
    if (odd) return f32(as_type<half>(u16((byte & 0xf0) ^ 0x5480)) - half(72));
    return f32(as_type<half>(u16((byte & 0x0f) ^ 0x6408)) - half(1032));
  }
  static f32 scale(u16 bits) { return fr_half_to_float(bits); }
};

struct FrFp8 {
  enum : int { kPerByte = 1 };
  // The fields move into an f16's, whose exponent bias is 8 more than FP8's.
  static f32 code(u8 byte, bool) {
    return fr_half_to_float(u32(i32(as_type<i8>(byte)) * 128) & 0xbf80u) * 256.0f;
  }
  // The scale is an f32's exponent field. A field of 0 means the subnormal 2^-127.
  static f32 scale(u8 bits) { return fr_from_bits(bits ? u32(bits) << 23 : 1u << 22); }
};

// The types that a quantized value is rounded to.

struct FrToF32 {
  typedef f32 Element;
  static f32 rounded(f32 x) { return x; }
};

struct FrToF16 {
  typedef u16 Element;
  static u16 rounded(f32 x) { return u16(fr_float_to_half(x)); }
};

struct FrToBf16 {
  typedef u16 Element;
  static u16 rounded(f32 x) { return u16(fr_float_to_bfloat(x)); }
};

template <class Format, class To, class Codes, class Scales>
struct FrQuantized {
  enum : int { kWidest = 16 };
  Codes window;
  Scales scales;
};

// A run must start at a whole byte, and have one scale.
template <class Format, class To, class Codes, class Scales>
FR_INLINE bool fr_has_runs(thread const FrQuantized<Format, To, Codes, Scales>& source, int count) {
  return source.window.left % 16 == 0 && fr_is_whole(source.window, decltype(Codes::left)(count));
}

template <int Count, class Format, class To, class Codes, class Scales, class Index>
FR_INLINE FrVector<typename To::Element, Count> fr_read_run(
    thread const FrQuantized<Format, To, Codes, Scales>& source, Index row, i32 column) {
  constexpr int kPerByte = Format::kPerByte;
  FrVector<typename To::Element, Count> run = {};
  if (row >= source.window.rows) return run;
  const Index at = source.window.left + Index(column);
  const f32 scale = Format::scale(*fr_address(source.scales, row, Index(at / 32)));
  const auto bytes = fr_load<(Count + kPerByte - 1) / kPerByte>(
      fr_address(source.window, row, Index(at / kPerByte)), true);
  FR_FOR(e, Count) {
    const bool odd = Count == 1 ? at % 2 != 0 : e % 2 != 0;
    run.at[e] = To::rounded(Format::code(bytes.at[e / kPerByte], odd) * scale);
  }
  return run;
}

template <class Format, class To, class Codes, class Scales, class Index>
FR_INLINE typename To::Element fr_read_one(
    thread const FrQuantized<Format, To, Codes, Scales>& source, Index row, i32 column) {
  if (source.window.left + Index(column) >= source.window.columns) return 0;
  return fr_read_run<1>(source, row, column).at[0];
}

// Loads and stores

template <class T, int M, int N, class Source, class Rows>
FR_INLINE void fr_tile_load(thread FrTile<T, M, N>& tile, thread const Source& source,
                            thread const Rows& rows, thread const FrPlace& place) {
  typedef FrTile<T, M, N> Tile;
  if (fr_has_runs(source, N)) {
    FR_FOR(i, Tile::kRows) {
      const auto row = fr_array_row<M>(source.window.top, rows, i, place);
      FR_FOR_STEP(j, Tile::kColumns, Tile::kRun) {
        const auto run = fr_read_run<Tile::kRun>(source, row, place.column<N>(j));
        FR_FOR(e, Tile::kRun) tile.at[i][j + e] = run.at[e];
      }
    }
    return;
  }
  FR_FOR(i, Tile::kRows) {
    const auto row = fr_array_row<M>(source.window.top, rows, i, place);
    FR_FOR(j, Tile::kColumns) tile.at[i][j] = fr_read_one(source, row, place.column<N>(j));
  }
}

template <class T, int M, int N, class Pointer, class Offset, class Index, class Rows>
FR_INLINE void fr_tile_store(thread const FrTile<T, M, N>& tile,
                             thread const FrWindow<Pointer, Offset, Index>& window,
                             thread const Rows& rows, thread const FrPlace& place) {
  typedef FrTile<T, M, N> Tile;
  const bool is_whole = fr_is_whole(window, Index(N));
  FR_FOR(i, Tile::kRows) {
    const Index row = fr_array_row<M>(window.top, rows, i, place);
    if (!place.owns_row<M>(i) || !place.owns_columns<N>() || row >= window.rows) continue;
    if (is_whole) {
      FR_FOR_STEP(j, Tile::kColumns, Tile::kRun) {
        const Pointer run = fr_address(window, row, window.left + Index(place.column<N>(j)));
        FR_FOR(e, Tile::kRun) run[e] = tile.at[i][j + e];
      }
    } else {
      FR_FOR(j, Tile::kColumns) {
        const Index column = window.left + Index(place.column<N>(j));
        if (column < window.columns) *fr_address(window, row, column) = tile.at[i][j];
      }
    }
  }
}

// Row reductions. The largest or smallest of floats is NaN if either is.

struct FrAdd {
  template <class T>
  static T of(T a, T b) {
    return a + b;
  }
  static i32 of(i32 a, i32 b) { return i32(u32(a) + u32(b)); }
  static i64 of(i64 a, i64 b) { return i64(u64(a) + u64(b)); }
};

struct FrMax {
  template <class T>
  static T of(T a, T b) {
    return a > b ? a : b;
  }
  static f32 of(f32 a, f32 b) { return a > b || metal::isnan(a) ? a : b; }
};

struct FrMin {
  template <class T>
  static T of(T a, T b) {
    return a < b ? a : b;
  }
  static f32 of(f32 a, f32 b) { return a < b || metal::isnan(a) ? a : b; }
};

// Both lanes take the operands in one order, so that they agree on the sign of a zero.
template <class Op, class T>
FR_INLINE T fr_with_lane(T mine, i32 bit, thread const FrPlace& place) {
  const T other = fr_simd_shuffle(mine, place.lane ^ bit);
  const bool is_first = (place.lane & bit) == 0;
  return Op::of(is_first ? mine : other, is_first ? other : mine);
}

template <class Op, class T, int M, int N>
FR_INLINE void fr_tile_reduce(thread FrTile<T, M, 1>& result, thread const FrTile<T, M, N>& source,
                              thread const FrPlace& place) {
  typedef FrTile<T, M, N> Tile;
  FR_FOR(i, Tile::kRows) {
    T total = source.at[i][0];
    FR_FOR(j, Tile::kColumns - 1) total = Op::of(total, source.at[i][j + 1]);
    total = fr_with_lane<Op>(total, FR_NEAR_LANE, place);
    result.at[i][0] = fr_with_lane<Op>(total, FR_FAR_LANE, place);
  }
}
