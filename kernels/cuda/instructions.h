// The instructions of sm_80 that tiles and the tuned kernels share.

#define FR_UNROLL _Pragma("unroll")

// Shared memory

// Addresses are integers here, since NVRTC 13.0 can loop for ever on pointer arithmetic like ours.
// The bits above the mask number a workgroup in its cluster, and without them this is a constant.
FR_INLINE u32 fr_shared_address(const void* p) {
  return u32(__cvta_generic_to_shared(p)) & 0xffffff;
}

template <class T>
FR_INLINE T& fr_shared(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Starts to copy a unit, or to fill it with zeros if it is not `inside`.
template <int Unit>
FR_INLINE void fr_copy_async(u32 to, u64 from, bool inside) {
#define FR_COPY(variant)                                                             \
  asm volatile("{ .reg .pred outside; setp.eq.u32 outside, %2, 0; cp.async." variant \
               " [%0], [%1], %3, outside; }" ::"r"(to),                              \
               "l"(from), "r"(u32(inside)), "n"(Unit))
  if constexpr (Unit == 16) FR_COPY("cg.shared.global.L2::256B");  // only this size can bypass L1
  if constexpr (Unit < 16) FR_COPY("ca.shared.global");
}

FR_INLINE void fr_commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, except for the newest `Groups` commits of them.
template <int Groups>
FR_INLINE void fr_await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Groups) : "memory");
}

// Pairs of 16-bit floats

enum FrHalf { kFrF16, kFrBf16 };

template <FrHalf Half>
FR_INLINE u32 fr_round_pair(f32 low, f32 high) {
  u32 pair;
  if (Half == kFrF16) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  if (Half == kFrBf16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// a * b + c on pairs. sm_80 has no other arithmetic on pairs of bf16.
template <FrHalf Half>
FR_INLINE u32 fr_fma_pair(u32 a, u32 b, u32 c = 0x80008000) {
  if (Half == kFrF16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  if (Half == kFrBf16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// The tensor cores. An instruction takes 32 bytes along K, which is called a step.

enum FrOperands { kFrOfF16, kFrOfBf16, kFrOfI8 };

// One step of 16 rows of A or 16 columns of B. Registers 0 and 2 have the first eight of those, and
// registers 0 and 1 the first half of the step.
struct FrBlock16 {
  u32 r[4];
};

#define FR_MMA(shape_and_types, kind)                                    \
  asm("mma.sync.aligned." shape_and_types                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(upper[0]), kind(upper[1]), kind(lower[0]), kind(lower[1])   \
      : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b0), "r"(b1))

// Adds one step to 16 x 8 sums.
template <FrOperands Type, class Sum>
FR_INLINE void fr_mma_step(Sum* upper, Sum* lower, FrBlock16 a, u32 b0, u32 b1) {
  if constexpr (Type == kFrOfF16) FR_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  if constexpr (Type == kFrOfBf16) FR_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  if constexpr (Type == kFrOfI8) FR_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

// Quantized codes. docs/quantization.md gives the formats.
//
// The instruction that converts an integer to a float is slow. So a code is made unsigned and
// placed in the mantissa of a power of two, and the number that encodes 0 in that way is
// subtracted.

enum FrFormat { kFrInt8, kFrInt4, kFrFp8 };

// (a & mask) ^ flip. Written in C, with two constants, it takes two instructions.
FR_INLINE u32 fr_mask_and_flip(u32 a, u32 mask, u32 flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(mask), "r"(flip));
  return a;
}

// Two codes as a pair, exactly. `bits` has a code at the bottom of each half. FP8 codes come out
// too small by the difference of the exponent biases: 2^8 times in f16, and 2^120 in bf16.
template <FrFormat Format, FrHalf Half>
FR_INLINE u32 fr_codes_as(u32 bits) {
  constexpr bool kIsF16 = Half == kFrF16;
  constexpr u32 kOnes = kIsF16 ? 0x3c003c00 : 0x3f803f80, kSigns = 0x80008000;
  constexpr u32 kBase = kIsF16 ? 0x64006400 : 0x43004300;  // 1024 or 128, whose last bit is worth 1
  if (Format == kFrFp8) return (bits << 8 & kSigns) | (bits & 0x007f007f) << (kIsF16 ? 7 : 4);
  if (Format == kFrInt8 && !kIsF16) {
    // The mantissa has only 7 bits, so a code's sign bit doubles the subtrahend instead.
    const u32 subtrahend = fr_mask_and_flip(bits, 0x00800080, kBase | kSigns);
    return fr_fma_pair<Half>(fr_mask_and_flip(bits, 0x007f007f, kBase), kOnes, subtrahend);
  }
  constexpr u32 kMask = Format == kFrInt8 ? 0x00ff00ff : 0x000f000f;
  constexpr u32 kZero = kBase | (Format == kFrInt8 ? 0x00800080 : 0x00080008);
  return fr_fma_pair<Half>(fr_mask_and_flip(bits, kMask, kZero), kOnes, kZero | kSigns);
}
