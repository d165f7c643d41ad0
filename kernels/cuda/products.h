// Products of tiles on the tensor cores: mma.sync from sm_80 on, and wgmma on sm_90a.
//
// An operand is a staged tile, or for A a fragment of halves. A staged operand is "K-major" if its
// rows run along K: A as (M, K), or B as (N, K). An operand of i8 must be.

// Term number `Term` of the three bf16 that add up to each element exactly. The first is rounded
// towards zero, so that it cannot overflow. The later terms of an infinity are NaN.
template <int Term, class Result, class Source>
FR_INLINE void fr_term(Result& result, const Source& x) {
  FR_EACH_SLOT(Result, 2) {
    f32 low = x.at[i][j], high = x.at[i][j + 1];
    u32 pair;
    asm("cvt.rz.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    FR_UNROLL for (int term = 0; term < Term; ++term) {
      low -= fr_from_bits(pair << 16), high -= fr_from_bits(pair & 0xffff0000);
      pair = fr_round_pair<kFrBf16>(low, high);
    }
    result.pairs[i][j / 2] = pair;
  }
}

template <bool KMajor, class T, int M, int N>
FR_INLINE FrBlock16 fr_block(FrStaged<T, M, N> staged, u32 first, int step) {
  u32 a, b, c, d;
  if (KMajor) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(fr_block_address(staged, first, 32 * step)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %2, %1, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(fr_block_address(staged, 16 * step, 2 * first)));
  }
  return {{a, b, c, d}};
}

// A step of A, in this warp's band number `band` of a product of Rows rows.
template <bool KMajor, int Rows, class T, int M, int N>
FR_INLINE FrBlock16 fr_left(FrStaged<T, M, N> a, int band, int step) {
  return fr_block<KMajor>(a, 16 * fr_band<Rows>(band), step);
}

template <bool, int, int M, int N>
FR_INLINE FrBlock16 fr_left(const FrHalves<M, N>& a, int band, int step) {
  const auto &upper = a.pairs[2 * band], &lower = a.pairs[2 * band + 1];
  return {{upper[2 * step], lower[2 * step], upper[2 * step + 1], lower[2 * step + 1]}};
}

template <bool KMajor, class Staged>
constexpr int kFrSteps = KMajor ? Staged::kRowBytes / 32 : Staged::kM / 16;

// sums += a @ b
template <FrOperands Type, bool AKMajor, bool BKMajor, class Sums, class A, class B>
FR_INLINE void fr_mma(Sums& sums, const A& a, B b) {
  constexpr int kBands = Sums::kRows / 2;
  FR_UNROLL for (int step = 0; step < kFrSteps<BKMajor, B>; ++step) {
    FrBlock16 left[kBands];
    FR_UNROLL for (int n = 0; n < kBands; ++n) left[n] = fr_left<AKMajor, Sums::kM>(a, n, step);
    FR_UNROLL for (int j = 0; j < Sums::kColumns; j += 4) {
      const FrBlock16 right = fr_block<BKMajor>(b, 4 * j, step);
      FR_UNROLL for (int n = 0; n < kBands; ++n) {
        auto *upper = sums.at[2 * n] + j, *lower = sums.at[2 * n + 1] + j;
        fr_mma_step<Type>(upper, lower, left[n], right.r[0], right.r[2]);
        fr_mma_step<Type>(upper + 2, lower + 2, left[n], right.r[1], right.r[3]);
      }
    }
  }
}

// wgmma. Four warps multiply 64 rows together, asynchronously. An instruction's operand list
// depends on N, so the emitter prints each one that it needs, as a struct with a function `run`.

// The matrix descriptor of a step, from the row of A or the column of B that is numbered `first`,
// which is a multiple of 64. The hardware applies the swizzle.
template <bool KMajor, class Staged>
FR_INLINE u64 fr_descriptor(Staged staged, u32 first, int step) {
  constexpr u32 kPanel = Staged::kPanel, kPanelBytes = kPanel * Staged::kM;
  constexpr u64 kSwizzle = kPanel == 128 ? 1 : kPanel == 64 ? 2 : 3;
  const u32 start = staged.base + first * (KMajor ? kPanel : 2 * Staged::kM);
  const u32 along =
      KMajor ? 32 * step / kPanel * kPanelBytes + 32 * step % kPanel : 16 * step * kPanel;
  // Addresses are below 2^18, so adding to the first field cannot carry into the next.
  const u32 low = start / 16 + (along / 16 + (kPanelBytes / 16 << 16));
  return low | u64(8 * kPanel / 16) << 32 | kSwizzle << 62;
}

template <bool KMajor, int Rows, class T, int M, int N>
FR_INLINE u64 fr_wgmma_left(FrStaged<T, M, N> a, int band, int step) {
  return fr_descriptor<KMajor>(a, (band * kFrWarps * 16 + fr_thread() / 128 * 64) % Rows, step);
}

template <bool, int, int M, int N>
FR_INLINE FrBlock16 fr_wgmma_left(const FrHalves<M, N>& a, int band, int step) {
  return fr_left<true, M>(a, band, step);
}

// Starts `sums += a @ b`, or `sums = a @ b` unless `Adds`.
template <class Instruction, bool Adds, bool AKMajor, bool BKMajor, class Sums, class A, class B>
FR_INLINE void fr_wgmma(Sums& sums, const A& a, B b) {
  FR_UNROLL for (int step = 0; step < kFrSteps<BKMajor, B>; ++step) {
    FR_UNROLL for (int n = 0; n < Sums::kRows / 2; ++n) {
      Instruction::run(sums.at[2 * n], sums.at[2 * n + 1],
                       fr_wgmma_left<AKMajor, Sums::kM>(a, n, step),
                       fr_descriptor<BKMajor>(b, 0, step), Adds || step);
    }
  }
}

// Keeps the compiler from moving a use or a change of these registers across the instructions
// below.
FR_INLINE void fr_pin(f32& x) { asm volatile("" : "+f"(x)); }
FR_INLINE void fr_pin(i32& x) { asm volatile("" : "+r"(x)); }
FR_INLINE void fr_pin(u32& x) { asm volatile("" : "+r"(x)); }

template <class Fragment>
FR_INLINE void fr_pin(Fragment& x) {
  FR_EACH_SLOT(Fragment, 1 + Fragment::kPacked) {
    if constexpr (Fragment::kPacked) {
      fr_pin(x.pairs[i][j / 2]);
    } else {
      fr_pin(x.at[i][j]);
    }
  }
}

FR_INLINE void fr_begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FR_INLINE void fr_commit_products() { asm volatile("wgmma.commit_group.sync.aligned;"); }

// Waits for all but the newest `Groups` commits.
template <int Groups>
FR_INLINE void fr_await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Groups) : "memory");
}
