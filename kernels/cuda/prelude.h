// The primitives that generated CUDA calls. They need no header from the CUDA toolkit.

extern __shared__ __align__(16) u8 fr_dynamic_shared[];

FR_INLINE u32 fr_padded(u64 nbytes) { return (u32(nbytes) + 15) & ~15u; }

template <class T>
FR_INLINE T* fr_global(u64 address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

FR_INLINE f32 fr_from_bits(u32 bits) { return __uint_as_float(bits); }
FR_INLINE u32 fr_to_bits(f32 x) { return __float_as_uint(x); }

FR_INLINE f32 fr_half_to_float(u32 bits) {
  f32 x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(u16(bits)));
  return x;
}

FR_INLINE u32 fr_float_to_half(f32 x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

FR_INLINE u32 fr_float_to_bfloat(f32 x) {
#if __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const u32 bits = fr_to_bits(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

FR_INLINE f32 fr_abs(f32 x) { return fabsf(x); }
FR_INLINE f32 fr_floor(f32 x) { return floorf(x); }
FR_INLINE f32 fr_rint(f32 x) { return rintf(x); }
FR_INLINE f32 fr_sqrt(f32 x) { return sqrtf(x); }
FR_INLINE f32 fr_exp(f32 x) { return expf(x); }
FR_INLINE f32 fr_exp2(f32 x) { return exp2f(x); }
FR_INLINE f32 fr_log(f32 x) { return logf(x); }
FR_INLINE f32 fr_log2(f32 x) { return log2f(x); }
FR_INLINE f32 fr_tanh(f32 x) { return tanhf(x); }
FR_INLINE f32 fr_sin(f32 x) { return sinf(x); }
FR_INLINE f32 fr_cos(f32 x) { return cosf(x); }
FR_INLINE f32 fr_erf(f32 x) { return erff(x); }
FR_INLINE f32 fr_pow(f32 x, f32 y) { return powf(x, y); }
FR_INLINE f32 fr_fmod(f32 x, f32 y) { return fmodf(x, y); }
FR_INLINE f32 fr_fma(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }

// SIMD operations are only ever reached by whole warps.

FR_INLINE u32 fr_lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) & 31;
}

template <class T, class Combine>
FR_INLINE T fr_simd_reduce(T x, Combine combine) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2)
    x = combine(x, __shfl_xor_sync(~0u, x, distance));
  return x;
}

template <class T>
FR_INLINE T fr_simd_sum(T x) {
  return fr_simd_reduce(x, [](T a, T b) { return a + b; });
}
FR_INLINE i32 fr_simd_sum(i32 x) { return fr_simd_sum(u32(x)); }
FR_INLINE i64 fr_simd_sum(i64 x) { return fr_simd_sum(u64(x)); }

template <class T>
FR_INLINE T fr_simd_max(T x) {
  return fr_simd_reduce(x, [](T a, T b) { return b > a || b != b ? b : a; });
}

template <class T>
FR_INLINE T fr_simd_min(T x) {
  return fr_simd_reduce(x, [](T a, T b) { return b < a || b != b ? b : a; });
}

template <class T>
FR_INLINE T fr_simd_shuffle(T x, i32 lane) {
  return __shfl_sync(~0u, x, lane);
}

FR_INLINE bool fr_simd_any(bool condition) { return __any_sync(~0u, condition); }
FR_INLINE void fr_barrier() { __syncthreads(); }

// L2 is coherent across multiprocessors, so a prefetch into L2 cannot leave stale data, even before
// fr_await_predecessors.
FR_INLINE void fr_prefetch(const void* p) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(p)));
}

template <class T>
FR_INLINE T fr_atomic_add(T* p, T x) {
  return atomicAdd(p, x);
}
template <class T>
FR_INLINE T fr_atomic_min(T* p, T x) {
  return atomicMin(p, x);
}
template <class T>
FR_INLINE T fr_atomic_max(T* p, T x) {
  return atomicMax(p, x);
}
template <class T>
FR_INLINE T fr_atomic_cas(T* p, T expected, T desired) {
  return atomicCAS(p, expected, desired);
}

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) FrVector {
  T at[N];
};

template <int N, class T>
FR_INLINE FrVector<T, N> fr_load(const T* p, bool ok) {
  using Vector = FrVector<T, N>;
  if (ok && reinterpret_cast<u64>(p) % alignof(Vector) == 0) {
    return *reinterpret_cast<const Vector*>(p);
  }
  Vector vector = {};
  if (ok) {
#pragma unroll
    for (int j = 0; j < N; ++j) vector.at[j] = p[j];
  }
  return vector;
}

template <class T, int N>
FR_INLINE void fr_store(T* p, FrVector<T, N> vector) {
  if (reinterpret_cast<u64>(p) % alignof(FrVector<T, N>) == 0) {
    *reinterpret_cast<FrVector<T, N>*>(p) = vector;
    return;
  }
#pragma unroll
  for (int j = 0; j < N; ++j) p[j] = vector.at[j];
}
