// Float functions for generated C: `fr_name` on one value, and `fr_vname` on a vector.
//
// Both forms give the same bits, so a result does not depend on whether its operand is uniform.

FR_INLINE f32 fr_from_bits(u32 bits) { return fr_word_as_float(bits); }
FR_INLINE u32 fr_to_bits(f32 x) { return ((vu32)fr_splat_f32(x))[0]; }

#define fr_abs __builtin_fabsf
#define fr_floor __builtin_floorf
#define fr_rint __builtin_rintf
#define fr_sqrt __builtin_sqrtf
#define fr_fma __builtin_fmaf
#define fr_fmod __builtin_fmodf
#define fr_pow __builtin_powf
#define fr_exp(x) fr_vexp(fr_splat_f32(x))[0]
#define fr_exp2(x) fr_vexp2(fr_splat_f32(x))[0]
#define fr_log(x) fr_vlog(fr_splat_f32(x))[0]
#define fr_log2(x) fr_vlog2(fr_splat_f32(x))[0]
#define fr_tanh(x) fr_vtanh(fr_splat_f32(x))[0]
#define fr_sin(x) fr_vsin(fr_splat_f32(x))[0]
#define fr_cos(x) fr_vcos(fr_splat_f32(x))[0]
#define fr_erf(x) fr_verf(fr_splat_f32(x))[0]
#define fr_float_to_half(x) fr_vfloat_to_half(fr_splat_f32(x))[0]
#define fr_float_to_bfloat(x) fr_vfloat_to_bfloat(fr_splat_f32(x))[0]

#define FR_BY_LANE(x, call)                             \
  FR_UNROLL for (int l = 0; l < FR_V; ++l) x[l] = call; \
  return x
#define FR_ROUND_AS_SET 4  // _MM_FROUND_CUR_DIRECTION: round as MXCSR says

FR_INLINE vf32 fr_vabs(vf32 x) { return (vf32)((vu32)x & 0x7fffffff); }
FR_INLINE vf32 fr_flip_by(vf32 x, vu32 sign) { return (vf32)((vu32)x ^ (sign & 0x80000000)); }

FR_INLINE vf32 fr_vfma(vf32 a, vf32 b, vf32 c) {
#if FR_AVX512
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, FR_ROUND_AS_SET);
#elif FR_AVX2 && FR_HINT
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif FR_NEON && FR_HINT
  return __builtin_aarch64_fmav4sf(a, b, c);
#else
  FR_BY_LANE(c, fr_fma(a[l], b[l], c[l]));
#endif
}

FR_INLINE vf32 fr_vsqrt(vf32 x) {
#if FR_AVX512 || FR_AVX2
  __asm__("vsqrtps %0, %0" : "+v"(x));
  return x;
#elif FR_NEON
  __asm__("fsqrt %0.4s, %0.4s" : "+w"(x));
  return x;
#else
  FR_BY_LANE(x, fr_sqrt(x[l]));
#endif
}

// On x86, the immediate 9 means: round down, and raise no inexact exception.
FR_INLINE vf32 fr_vfloor(vf32 x) {
#if FR_AVX512
  __asm__("vrndscaleps $9, %0, %0" : "+v"(x));
  return x;
#elif FR_AVX2
  __asm__("vroundps $9, %0, %0" : "+x"(x));
  return x;
#elif FR_NEON
  __asm__("frintm %0.4s, %0.4s" : "+w"(x));
  return x;
#else
  FR_BY_LANE(x, fr_floor(x[l]));
#endif
}

// On x86, the immediate 8 means: round to the nearest even, and raise no inexact exception.
FR_INLINE vf32 fr_vrint(vf32 x) {
#if FR_AVX512
  __asm__("vrndscaleps $8, %0, %0" : "+v"(x));
  return x;
#elif FR_AVX2
  __asm__("vroundps $8, %0, %0" : "+x"(x));
  return x;
#elif FR_NEON
  __asm__("frintn %0.4s, %0.4s" : "+w"(x));
  return x;
#else
  FR_BY_LANE(x, fr_rint(x[l]));
#endif
}

FR_OUTLINE vf32 fr_vfmod(vf32 x, vf32 y) {
  for (int l = 0; l < FR_V; ++l) x[l] = fr_fmod(x[l], y[l]);
  return x;
}

FR_OUTLINE vf32 fr_vpow(vf32 x, vf32 y) {
  for (int l = 0; l < FR_V; ++l) x[l] = fr_pow(x[l], y[l]);
  return x;
}

// Half precision

FR_INLINE vf32 fr_from_halves(vu16 halves) {
  vf32 x;
#if FR_AVX512 || FR_AVX2
  __asm__("vcvtph2ps %1, %0" : "=v"(x) : "v"(halves));
#elif FR_NEON
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(halves));
#else
  // Scaling rebiases the exponent, and normalises subnormals on the way.
  const vu32 bits = FR_CONVERT(halves, vu32), magnitude = (bits & 0x7fff) << 13;
  x = fr_select_f32((bits & 0x7c00) == 0x7c00, (vf32)(magnitude | 0x7f800000),
                    (vf32)magnitude * 0x1p112f);
  x = fr_flip_by(x, bits << 16);
#endif
  return x;
}

FR_INLINE vf32 fr_vhalf_to_float(vu32 bits) { return fr_from_halves(fr_narrow_u16(bits)); }

FR_INLINE f32 fr_half_to_float(u32 bits) {
#if FR_AVX512 || FR_AVX2
  FR_VECTOR(f32, 4) x = (FR_VECTOR(f32, 4))(FR_VECTOR(u32, 4)){bits};
  __asm__("vcvtph2ps %0, %0" : "+x"(x));
  return x[0];
#else
  return fr_from_halves((vu16){bits})[0];
#endif
}

// A NaN gets its quiet bit, so that it stays a NaN.
FR_INLINE vu32 fr_vfloat_to_bfloat(vf32 x) {
  const vu32 upper = (vu32)x >> 16;
  return fr_select_u32(x != x, upper | 0x40, ((vu32)x + 0x7fff + (upper & 1)) >> 16);
}

FR_INLINE vu32 fr_vfloat_to_half(vf32 x) {
#if FR_AVX512 || FR_AVX2
  vu16 halves;
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(x));
  return fr_widen_u16(halves);
#elif FR_NEON
  vu16 halves;
  __asm__("fcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(x));
  return fr_widen_u16(halves);
#else
  const vf32 size = fr_vabs(x);
  const vu32 rebiased = (vu32)size - (112u << 23);
  const vu32 normal = (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13;
  const vu32 subnormal = (vu32)(size + 0.5f) & 0x7ff;  // 0.5's ulp is f16's smallest subnormal
  vu32 bits = fr_select_u32(size < 0x1p-14f, subnormal, normal);
  bits = fr_select_u32(size >= 65520.0f, fr_splat_u32(0x7c00), bits);
  return fr_select_u32(x != x, fr_splat_u32(0x7e00), bits) | ((vu32)x >> 16 & 0x8000);
#endif
}

// Transcendental functions. Each reduces its argument to a range in which a short series has f32
// accuracy.

#define FR_POLYNOMIAL(x, ...) \
  fr_horner(x, (const f32[]){__VA_ARGS__}, sizeof((const f32[]){__VA_ARGS__}) / sizeof(f32))

#define FR_LENGTH(array) (int)(sizeof(array) / sizeof(array[0]))

// Coefficients run from the constant term up.
FR_INLINE vf32 fr_horner(vf32 x, const f32* c, int n) {
  vf32 sum = fr_splat_f32(c[n - 1]);
  FR_UNROLL for (int j = n - 2; j >= 0; --j) sum = fr_vfma(sum, x, fr_splat_f32(c[j]));
  return sum;
}

// Rounds `x * scale` to the nearest integer. Returns that as a float, and stores it in `whole`.
FR_INLINE vf32 fr_nearest(vf32 x, f32 scale, vi32* whole) {
  const vf32 no_fraction = fr_splat_f32(0x1.8p23f);
  const vf32 sum = fr_vfma(x, fr_splat_f32(scale), no_fraction);
  *whole = (vi32)sum - (vi32)no_fraction;
  return sum - no_fraction;
}

FR_INLINE vf32 fr_two_to(vi32 k) { return (vf32)((k + 127) << 23); }

// y * 2^k, in two steps, since 2^k itself may be out of range.
FR_INLINE vf32 fr_scale(vf32 y, vi32 k) { return y * fr_two_to(k >> 1) * fr_two_to(k - (k >> 1)); }

#define FR_LOG2_E 0x1.715476p0f
#define FR_LN2_HIGH 0x1.62e430p-1f
#define FR_LN2_LOW -0x1.05c610p-29f

// Stores k = round(x / ln 2), and returns e^(x - k ln 2) - 1. So e^x = 2^k (1 + result).
FR_INLINE vf32 fr_exp_fraction(vf32 x, vi32* k) {
  const vf32 n = fr_nearest(x, FR_LOG2_E, k);
  const vf32 r = fr_vfma(n, fr_splat_f32(-FR_LN2_LOW), fr_vfma(n, fr_splat_f32(-FR_LN2_HIGH), x));
  return fr_vfma(r * r,
                 FR_POLYNOMIAL(r, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f), r);
}

FR_SERIES vf32 fr_vexp(vf32 x) {
  // Attention's masked scores are -inf, so a result of 0 is common. Those lanes compute exp(0)
  // instead, because an underflow is slow on some processors.
  const vbool vanishes = x < -104.0f;
  x = fr_select_f32(vanishes, fr_splat_f32(0), fr_select_f32(x > 89.0f, fr_splat_f32(89), x));
  vi32 k;
  const vf32 y = 1.0f + fr_exp_fraction(x, &k);
  return fr_select_f32(vanishes, fr_splat_f32(0), fr_scale(y, k));
}

// 2^x = 2^k 2^r with |r| <= 1/2, and term n of 2^r is (r ln 2)^n / n!. A whole x gives r = 0, and
// so an exact result. Lanes whose result is 0 avoid the underflow, as in fr_vexp.
FR_SERIES vf32 fr_vexp2(vf32 x) {
  const vbool vanishes = x < -150.0f;
  x = fr_select_f32(vanishes, fr_splat_f32(0), fr_select_f32(x > 128.0f, fr_splat_f32(128), x));
  vi32 k;
  const vf32 r = x - fr_nearest(x, 1, &k);
  const vf32 y = FR_POLYNOMIAL(r, 1, 6.93147181e-01f, 2.40226507e-01f, 5.55041087e-02f,
                               9.61812911e-03f, 1.33335581e-03f, 1.54035304e-04f, 1.52527338e-05f);
  return fr_select_f32(vanishes, fr_splat_f32(0), fr_scale(y, k));
}

FR_SERIES vf32 fr_vtanh(vf32 x) {
  const vf32 size = fr_vabs(x);
  vi32 k;
  const vf32 fraction =
      fr_exp_fraction(2 * fr_select_f32(size > 10.0f, fr_splat_f32(10), size), &k);
  const vf32 exp_less_1 = fr_vfma(fraction, fr_two_to(k), fr_two_to(k) - 1.0f);
  return fr_flip_by(exp_less_1 / (exp_less_1 + 2.0f), (vu32)x);
}

// Writes a positive x as 2^n (1 + f), with 1 + f within a factor of sqrt(2) from 1. Stores n, and
// returns log(1 + f), which is 2 atanh(s) for s = f / (f + 2).
FR_INLINE vf32 fr_log_fraction(vf32 x, vf32* n) {
  const vbool tiny = x < 0x1p-126f;
  const vi32 bits = (vi32)fr_select_f32(tiny, x * 0x1p24f, x), k = (bits - 0x3f3504f3) >> 23;
  const vf32 f = (vf32)(bits - (k << 23)) - 1.0f, s = f / (f + 2.0f), s2 = s * s;
  const vf32 tail = s2 * FR_POLYNOMIAL(s2, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
  *n = FR_CONVERT(k - (tiny & 24), vf32);
  return fr_vfma(s, tail - f, f);
}

// Corrects y, a logarithm of x, where x is not positive or not finite.
FR_INLINE vf32 fr_log_edges(vf32 x, vf32 y) {
  y = fr_select_f32(x == 0.0f, fr_splat_f32(-__builtin_inff()), y);
  y = fr_select_f32(x < 0.0f, fr_splat_f32(__builtin_nanf("")), y);
  return fr_select_f32(x < __builtin_inff(), y, x);
}

FR_SERIES vf32 fr_vlog(vf32 x) {
  vf32 n;
  const vf32 fraction = fr_log_fraction(x, &n);
  const vf32 low = fr_vfma(n, fr_splat_f32(FR_LN2_LOW), fraction);
  return fr_log_edges(x, fr_vfma(n, fr_splat_f32(FR_LN2_HIGH), low));
}

// A power of two has a fraction of 0, and so an exact result.
FR_SERIES vf32 fr_vlog2(vf32 x) {
  vf32 n;
  const vf32 fraction = fr_log_fraction(x, &n);
  return fr_log_edges(x, fr_vfma(fraction, fr_splat_f32(FR_LOG2_E), n));
}

// Replaces the given lanes of y with libm's result, where x is too large for fr_sine's reduction.
FR_OUTLINE vf32 fr_far_sine(vf32 y, vf32 x, u32 lanes, int quarters) {
  for (; lanes; lanes &= lanes - 1) {
    const int l = fr_first_lane(lanes);
    y[l] = quarters ? __builtin_cosf(x[l]) : __builtin_sinf(x[l]);
  }
  return y;
}

// sin(x + quarters * pi / 2)
FR_INLINE vf32 fr_sine(vf32 x, int quarters) {
  vi32 k;
  const vf32 n = fr_nearest(x, 0x1.45f306p-1f, &k);
  vf32 r = fr_vfma(n, fr_splat_f32(-0x1.921fb6p0f), x);
  r = fr_vfma(n, fr_splat_f32(0x1.ee59dap-50f), fr_vfma(n, fr_splat_f32(0x1.777a5cp-25f), r));
  const vf32 r2 = r * r;
  const vf32 odd = FR_POLYNOMIAL(r2, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f);
  const vf32 even =
      FR_POLYNOMIAL(r2, 1, -1 / 2.f, 1 / 24.f, -1 / 720.f, 1 / 40320.f, -1 / 3628800.f);
  k += quarters;
  vf32 y = fr_select_f32((k & 1) != 0, even, fr_select_f32(x == 0.0f, x, fr_vfma(r * r2, odd, r)));
  y = fr_flip_by(y, (vu32)k << 30);
  const u32 far = fr_bits(fr_vabs(x) > 0x1p20f);
  return FR_RARELY(far) ? fr_far_sine(y, x, far, quarters) : y;
}

FR_SERIES vf32 fr_vsin(vf32 x) { return fr_sine(x, 0); }
FR_SERIES vf32 fr_vcos(vf32 x) { return fr_sine(x, 1); }

// Two Chebyshev fits. For |x| < 1, erf(x) / x - 1 is a polynomial in x^2. From 1 to 4,
// log(1 - erf(x)) is a polynomial in x - 1.
static const f32 kFrErfNear[] = {1.28379166e-01f,  -3.76126260e-01f, 1.12835944e-01f,
                                 -2.68542115e-02f, 5.18908724e-03f,  -8.01686430e-04f,
                                 7.87587487e-05f};
static const f32 kFrErfFar[] = {-1.84960556e+00f, -2.63896775e+00f, -8.43104720e-01f,
                                -4.15757410e-02f, 1.00778081e-02f,  -2.05430086e-03f,
                                3.20239575e-04f,  -3.29608301e-05f, 1.63715140e-06f};

FR_INLINE vf32 fr_erf_far_argument(vf32 x) {
  return fr_select_f32(fr_vabs(x) > 4.0f, fr_splat_f32(4), fr_vabs(x)) - 1.0f;
}

// `near` is the first polynomial, and `tail` the exponential of the second.
FR_INLINE vf32 fr_erf_from(vf32 x, vf32 near, vf32 tail) {
  return fr_select_f32(fr_vabs(x) < 1.0f, fr_vfma(near, x, x), fr_flip_by(1.0f - tail, (vu32)x));
}

FR_SERIES vf32 fr_verf(vf32 x) {
  const vf32 far = fr_horner(fr_erf_far_argument(x), kFrErfFar, FR_LENGTH(kFrErfFar));
  return fr_erf_from(x, fr_horner(x * x, kFrErfNear, FR_LENGTH(kFrErfNear)), fr_vexp(far));
}
