// The primitives that generated MSL calls. A pointer's address space is part of its type, so a
// function that takes a pointer is defined once for each space.

FR_INLINE f32 fr_from_bits(u32 bits) { return as_type<f32>(bits); }
FR_INLINE u32 fr_to_bits(f32 x) { return as_type<u32>(x); }
FR_INLINE f32 fr_half_to_float(u32 bits) { return f32(as_type<half>(u16(bits))); }
FR_INLINE u32 fr_float_to_half(f32 x) { return as_type<u16>(half(x)); }

// A NaN gets its quiet bit, so that it stays a NaN.
FR_INLINE u32 fr_float_to_bfloat(f32 x) {
  const u32 bits = fr_to_bits(x), upper = bits >> 16;
  return (bits & 0x7fffffffu) > 0x7f800000u ? upper | 0x40u : (bits + 0x7fffu + (upper & 1u)) >> 16;
}

FR_INLINE f32 fr_abs(f32 x) { return metal::fabs(x); }
FR_INLINE f32 fr_floor(f32 x) { return metal::floor(x); }
FR_INLINE f32 fr_rint(f32 x) { return metal::rint(x); }
FR_INLINE f32 fr_fma(f32 a, f32 b, f32 c) { return metal::fma(a, b, c); }

// Classic Metal compiles everything with precise math, so the choice is made here.
#ifdef FR_FAST_MATH
#define FR_MATH metal::fast
#else
#define FR_MATH metal::precise
#endif
FR_INLINE f32 fr_sqrt(f32 x) { return FR_MATH::sqrt(x); }
FR_INLINE f32 fr_exp(f32 x) { return FR_MATH::exp(x); }
FR_INLINE f32 fr_exp2(f32 x) { return FR_MATH::exp2(x); }
FR_INLINE f32 fr_log(f32 x) { return FR_MATH::log(x); }
FR_INLINE f32 fr_log2(f32 x) { return FR_MATH::log2(x); }
FR_INLINE f32 fr_sin(f32 x) { return FR_MATH::sin(x); }
FR_INLINE f32 fr_cos(f32 x) { return FR_MATH::cos(x); }

// These are always precise. Their fast forms give NaN for tanh(100), or pow of a negative base.
FR_INLINE f32 fr_tanh(f32 x) { return metal::precise::tanh(x); }
FR_INLINE f32 fr_pow(f32 x, f32 y) { return metal::precise::pow(x, y); }
FR_INLINE f32 fr_fmod(f32 x, f32 y) { return metal::precise::fmod(x, y); }

// MSL has no erf. These are least-squares fits, of erf(x) / x below 1 and of log(erfc(x)) above.
FR_INLINE f32 fr_erf(f32 x) {
  const f32 a = metal::fabs(x);
  if (a < 1.0f) {
    const f32 t = x * x;
    f32 p = fr_fma(7.88234174e-05f, t, -8.01880728e-04f);
    p = fr_fma(p, t, 5.18930657e-03f);
    p = fr_fma(p, t, -2.68543251e-02f);
    p = fr_fma(p, t, 1.12835974e-01f);
    p = fr_fma(p, t, -3.76126260e-01f);
    return x * fr_fma(p, t, 1.12837911e+00f);
  }
  const f32 t = (a > 4.0f ? 4.0f : a) - 1.0f;  // NaN stays NaN
  f32 p = fr_fma(1.68758808e-04f, t, -1.76077452e-03f);
  p = fr_fma(p, t, 9.80125833e-03f);
  p = fr_fma(p, t, -4.14478332e-02f);
  p = fr_fma(p, t, -8.43131363e-01f);
  p = fr_fma(p, t, -2.63896585e+00f);
  return metal::copysign(1.0f - fr_exp(fr_fma(p, t, -1.84960556e+00f)), x);
}

// SIMD operations are only ever reached by whole SIMD groups. Metal's own SIMD functions take at
// most 32 bits, so 64-bit values are split.

FR_INLINE bool fr_simd_any(bool condition) { return metal::simd_any(condition); }

template <class T>
FR_INLINE T fr_simd_shuffle(T x, i32 lane) {
  return metal::simd_shuffle(x, u16(lane));
}
FR_INLINE bool fr_simd_shuffle(bool x, i32 lane) { return fr_simd_shuffle(u32(x), lane) != 0; }
FR_INLINE u64 fr_simd_shuffle(u64 x, i32 lane) {
  const u32 low = fr_simd_shuffle(u32(x), lane), high = fr_simd_shuffle(u32(x >> 32), lane);
  return u64(high) << 32 | low;
}
FR_INLINE i64 fr_simd_shuffle(i64 x, i32 lane) { return i64(fr_simd_shuffle(u64(x), lane)); }

FR_INLINE f32 fr_simd_sum(f32 x) { return metal::simd_sum(x); }
FR_INLINE u32 fr_simd_sum(u32 x) { return metal::simd_sum(x); }
FR_INLINE i32 fr_simd_sum(i32 x) { return i32(fr_simd_sum(u32(x))); }
FR_INLINE u64 fr_simd_sum(u64 x) {
  // The low word is summed as two 16-bit halves, which cannot overflow, so no carry is lost.
  const u64 low = fr_simd_sum(u32(x) & 0xffffu), middle = fr_simd_sum(u32(x) >> 16);
  return low + (middle << 16) + (u64(fr_simd_sum(u32(x >> 32))) << 32);
}
FR_INLINE i64 fr_simd_sum(i64 x) { return i64(fr_simd_sum(u64(x))); }

FR_INLINE i32 fr_simd_max(i32 x) { return metal::simd_max(x); }
FR_INLINE u32 fr_simd_max(u32 x) { return metal::simd_max(x); }
FR_INLINE u64 fr_simd_max(u64 x) {
  const u32 high = fr_simd_max(u32(x >> 32));
  return u64(high) << 32 | fr_simd_max(u32(x >> 32) == high ? u32(x) : 0u);
}
FR_INLINE i64 fr_simd_max(i64 x) { return i64(fr_simd_max(u64(x) ^ 1ul << 63) ^ 1ul << 63); }
FR_INLINE f32 fr_simd_max(f32 x) {
  const f32 most = metal::simd_max(x);  // ignores NaN
  return fr_simd_any(metal::isnan(x)) ? fr_from_bits(0x7fc00000u) : most;
}

template <class T>
FR_INLINE T fr_simd_min(T x) {
  return ~fr_simd_max(~x);
}
FR_INLINE f32 fr_simd_min(f32 x) { return -fr_simd_max(-x); }

FR_INLINE void fr_barrier() {
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device);
}

// Whether `condition` holds in any thread of the workgroup. `flag` starts at 0 and is never
// cleared, so this suits only a condition that stays true once it is true.
FR_INLINE bool fr_group_any(threadgroup metal::atomic_uint* flag, bool condition) {
  if (condition) metal::atomic_store_explicit(flag, 1u, metal::memory_order_relaxed);
  fr_barrier();
  const bool any = metal::atomic_load_explicit(flag, metal::memory_order_relaxed) != 0;
  fr_barrier();
  return any;
}

template <class Pointer>
FR_INLINE void fr_prefetch(Pointer) {}  // MSL has no prefetch

#define FR_ATOMIC(space, op)                                                                    \
  template <class T>                                                                            \
  FR_INLINE T fr_atomic_##op(space T* p, T x) {                                                 \
    return metal::atomic_fetch_##op##_explicit(reinterpret_cast<space metal::atomic<T>*>(p), x, \
                                               metal::memory_order_relaxed);                    \
  }

#define FR_ATOMICS(space)                                                                   \
  FR_ATOMIC(space, add)                                                                     \
  FR_ATOMIC(space, min)                                                                     \
  FR_ATOMIC(space, max)                                                                     \
  template <class T>                                                                        \
  FR_INLINE T fr_atomic_cas(space T* p, T expected, T desired) {                            \
    return fr_exchange_if(reinterpret_cast<space metal::atomic<T>*>(p), expected, desired); \
  }

FR_ATOMICS(device)
FR_ATOMICS(threadgroup)

template <class T, int N>
struct FrVector {
  T at[N];
};

#define FR_UNROLL _Pragma("clang loop unroll(full)")

// Metal's compiler merges adjacent accesses into one, but of four elements at most.
#define FR_VECTOR_ACCESS(space)                                   \
  template <int N, class T>                                       \
  FR_INLINE FrVector<T, N> fr_gather(space const T* p, bool ok) { \
    FrVector<T, N> vector = {};                                   \
    if (ok) {                                                     \
      FR_UNROLL for (int j = 0; j < N; ++j) vector.at[j] = p[j];  \
    }                                                             \
    return vector;                                                \
  }                                                               \
  template <class T, int N>                                       \
  FR_INLINE void fr_store(space T* p, FrVector<T, N> vector) {    \
    FR_UNROLL for (int j = 0; j < N; ++j) p[j] = vector.at[j];    \
  }

FR_VECTOR_ACCESS(device)
FR_VECTOR_ACCESS(threadgroup)
FR_VECTOR_ACCESS(thread)

template <int N, class Pointer>
FR_INLINE auto fr_load(Pointer p, bool ok) -> decltype(fr_gather<N>(p, ok)) {
  return fr_gather<N>(p, ok);
}

// A read-only array of 8-bit or 16-bit elements is read as 32-bit words if the address is aligned.
// The compiler's merging of four accesses then covers 16 bytes.
template <int N, class T>
FR_INLINE FrVector<T, N> fr_load(device const T* p, bool ok) {
  constexpr int kPerWord = sizeof(T) < 4 ? 4 / sizeof(T) : 1;
  if (kPerWord > 1 && N > 4) {
    if (ok && reinterpret_cast<u64>(p) % 4 == 0) {
      device const u32* words = reinterpret_cast<device const u32*>(p);
      FrVector<T, N> vector;
      FR_UNROLL for (int j = 0; j < N; ++j) {
        vector.at[j] = T(words[j / kPerWord] >> (j % kPerWord * 32 / kPerWord));
      }
      return vector;
    }
  }
  return fr_gather<N>(p, ok);
}

// On macOS 26, a loop that loads and stores one address is reported not to see its own stores,
// unless the pointer is coherent. So every access to such an array takes these. Language 3.1 has no
// such qualifier, and on macOS 27 the two together are reported to miscompile.
#if __METAL_VERSION__ >= 320
#define FR_COHERENT coherent(device) device
#else
#define FR_COHERENT volatile device
#endif

template <int N, class T>
FR_INLINE FrVector<T, N> fr_load_coherent(device T* p, bool ok) {
  typedef FR_COHERENT T* Pointer;
  const auto elements = Pointer(p);
  FrVector<T, N> vector = {};
  if (ok) {
    FR_UNROLL for (int j = 0; j < N; ++j) vector.at[j] = elements[j];
  }
  return vector;
}

template <class T, int N>
FR_INLINE void fr_store_coherent(device T* p, FrVector<T, N> vector) {
  typedef FR_COHERENT T* Pointer;
  const auto elements = Pointer(p);
  FR_UNROLL for (int j = 0; j < N; ++j) elements[j] = vector.at[j];
}

// The compiler of macOS 15 is reported to crash on a local array that is not initialised.
#if __METAL_VERSION__ >= 400
#define FR_LOCAL_START
#else
#define FR_LOCAL_START = {}
#endif
