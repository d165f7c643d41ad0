// Copies of tiles between global and shared memory.
//
// Where a window is aligned, a thread moves units of up to 16 bytes. Otherwise it moves elements.

// The slow way, for any alignment and strides, moves runs of this many elements. Narrow ones cannot
// be copied asynchronously, so a run's loads are in flight together before its one store.
template <class Staged>
constexpr u32 kFrRun = sizeof(typename Staged::Element) < 4 && Staged::kN % 4 == 0 ? 4 : 1;

// Copies the run at (r, c) of a staged tile, from the matrix's row `row`.
template <class Staged, class T>
FR_INLINE void fr_copy_run(Staged staged, u32 r, u32 c, FrWindow<T> window, FrIndex row) {
  u64 from = window.address(row, window.column(c));
  if constexpr (sizeof(T) >= 4) {
    fr_copy_async<sizeof(T)>(staged.element(r, c), from, window.has(row, window.column(c)));
  } else {
    FrVector<T, kFrRun<Staged>> run;
    FR_UNROLL for (u32 n = 0; n < kFrRun<Staged>;
                   ++n, from += i64(window.column_stride) * sizeof(T)) {
      run.at[n] = window.has(row, window.column(c + n)) ? *fr_global<T>(from) : 0;
    }
    fr_shared<decltype(run)>(staged.element(r, c)) = run;
  }
}

template <class Staged, class T>
FR_INLINE void fr_copy_runs(Staged staged, FrWindow<T> window) {
  constexpr u32 kN = Staged::kN, kCount = Staged::kM * kN, kStep = FR_THREADS * kFrRun<Staged>;
#pragma unroll 1
  for (u32 done = 0; done < kCount; done += kStep) {
    const u32 n = done + fr_thread() * kFrRun<Staged>;
    if (kCount % kStep == 0 || n < kCount)
      fr_copy_run(staged, n / kN, n % kN, window, window.row(n / kN));
  }
}

// This thread's part in the copies of a window that moves by a fixed step, as most do in a loop.
// What can be is worked out once, since a warp that is alone on its scheduler pays the full latency
// of every instruction.
//
// A thread keeps to one column of units, and goes down it `kDown` rows at a time. Some threads stay
// idle if that keeps `kDown` a multiple of the swizzle's 8 rows.
template <class Staged>
struct FrStream {
  using T = typename Staged::Element;
  static constexpr u32 kUnit = Staged::kUnit, kM = Staged::kM, kN = Staged::kN,
                       kRowBytes = Staged::kRowBytes;
  static constexpr bool kByPanel = kRowBytes / kUnit * 8 > FR_THREADS&& Staged::kPanel >= 16;
  static constexpr u32 kWidth = kByPanel ? Staged::kPanel : kRowBytes, kAcross = kWidth / kUnit;
  static constexpr u32 kFit = FR_THREADS / kAcross, kStride = kFit > 8 ? kFit / 8 * 8 : kFit;
  static constexpr u32 kDown = kStride < kM ? kStride : kM;

  bool in_units;  // if not, the other fields are unused
  u64 from;       // the address of this thread's first unit
  // How many of the matrix's rows and columns there are from that unit on, and how far it moves.
  FrIndex rows, columns, down, across;

  FR_METHOD static u32 row() { return fr_thread() / kAcross; }
  FR_METHOD static u32 byte() { return fr_thread() % kAcross * kUnit; }

  // `first` and `second` are the first two of `count` windows.
  FR_METHOD void open(FrWindow<T> first, FrWindow<T> second, u64 count) {
    down = FrUnsigned(second.top) - first.top, across = FrUnsigned(second.left) - first.left;
    // No window may start before the matrix, or so far after it that a position would wrap.
    constexpr FrUnsigned kFar = ~FrUnsigned(0) / 4;
    const FrUnsigned step = down | across;
    const bool goes_on =
        FrUnsigned(first.top | first.left) <= kFar && (!step || count <= kFar / step);
    in_units = kUnit >= 4 && goes_on && first.is_aligned(kUnit) && across * sizeof(T) % kUnit == 0;
    const FrIndex top = first.row(row()), left = first.column(byte() / sizeof(T));
    first.column_stride = 1;
    from = first.address(top, left);
    rows = FrUnsigned(first.rows) - top, columns = FrUnsigned(first.columns) - left;
  }

  // Starts to copy the next window. What lies outside becomes zero.
  FR_METHOD void copy(Staged staged, FrWindow<T> window) {
    if (!in_units || window.is_ragged(kUnit, kN)) {
      fr_copy_runs(staged, window);
    } else if constexpr (kUnit >= 4) {
      FR_UNROLL for (u32 below = 0; below < kM; below += kDown) {
        if (kDown * kAcross < FR_THREADS && row() >= kDown) break;
        if (below + kDown > kM && below + row() >= kM) break;
        const u32 to = staged.at(row() + below % 8, byte()) + below / 8 * 8 * Staged::kPitch;
        const u64 start = from + i64(below * sizeof(T)) * window.row_stride;
        FR_UNROLL for (u32 right = 0; right < kRowBytes; right += kWidth) {
          const bool inside = i32(below) < rows && i32(right / sizeof(T)) < columns;
          fr_copy_async<kUnit>(to + right * kM, start + right, inside);
        }
      }
    }
    from += (i64(down) * window.row_stride + across) * sizeof(T);
    rows = FrUnsigned(rows) - down, columns = FrUnsigned(columns) - across;
  }
};

// Starts to copy one window.
template <class Staged, class T>
FR_INLINE void fr_copy_in(Staged staged, FrWindow<T> window) {
  FrStream<Staged> stream;
  stream.open(window, window, 1);
  stream.copy(staged, window);
}

// The same for a gather. The four lanes that hold a row's number copy that row.
template <class Staged, class T, class Rows>
FR_INLINE void fr_copy_in(Staged staged, FrWindow<T> window, const Rows& rows) {
  constexpr u32 kUnit = Staged::kUnit, kM = Staged::kM, kN = Staged::kN;
  if constexpr (kUnit >= 4) {
    if (window.is_aligned(kUnit) && !window.is_ragged(kUnit, kN)) {
      constexpr u32 kElements = kUnit / sizeof(T);
      const u32 first = fr_thread() % 4 * kElements;
      FR_EACH_ROW(Rows) {
        if (!fr_owns<kM, 4>(i)) continue;
        const FrIndex row = rows.at[i][0];
        const u64 from = window.address(row, 0) + (i64(window.left) + first) * sizeof(T);
        FR_UNROLL for (u32 right = 0; right < kN; right += 4 * kElements) {
          if (first + right >= kN) continue;
          fr_copy_async<kUnit>(staged.element(fr_tile_row<kM>(i), first + right),
                               from + right * sizeof(T),
                               window.has(row, window.column(first + right)));
        }
      }
      return;
    }
  }
  FR_EACH_ROW(Rows) {
    if (!fr_owns<kM, 4>(i)) continue;
#pragma unroll 1
    for (u32 done = 0; done < kN; done += 4 * kFrRun<Staged>) {
      const u32 c = done + fr_thread() % 4 * kFrRun<Staged>;
      if (c < kN) fr_copy_run(staged, fr_tile_row<kM>(i), c, window, rows.at[i][0]);
    }
  }
}

// Stores a staged tile, `Run` elements at a time.
template <u32 Run, class Staged, class T>
FR_INLINE void fr_copy_runs_out(Staged staged, FrWindow<T> window) {
  using Vector = FrVector<T, Run>;
  constexpr u32 kN = Staged::kN, kCount = Staged::kM * kN;
#pragma unroll(Run > 1 ? 2 : 1)
  for (u32 done = 0; done < kCount; done += FR_THREADS * Run) {
    const u32 n = done + fr_thread() * Run;
    const FrIndex row = window.row(n / kN), column = window.column(n % kN);
    if ((kCount % (FR_THREADS * Run) && n >= kCount) || !window.has(row, column)) continue;
    window.template at<Vector>(row, column) = fr_shared<Vector>(staged.element(n / kN, n % kN));
  }
}

// Stores a staged tile, whose rows are a multiple of 16 bytes.
template <class Staged, class T>
FR_INLINE void fr_copy_out(Staged staged, FrWindow<T> window) {
  constexpr int kRun = 16 / sizeof(T);
  if (window.is_aligned(16) && !window.is_ragged(16, Staged::kN))
    return fr_copy_runs_out<kRun>(staged, window);
  fr_copy_runs_out<1>(staged, window);
}

// A barrier. With `ForWgmma`, this thread's writes also reach wgmma, which reads shared memory
// through the asynchronous proxy.
template <bool ForWgmma>
FR_INLINE void fr_fence() {
  if (ForWgmma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}
