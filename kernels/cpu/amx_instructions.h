// Intel's AMX, whose eight registers have 16 rows of 16 words. Tiles and a tuned kernel use it.
//
// The instructions are given as bytes, so that any assembler takes them. They need the permission
// that toolchain/cpu.py asks for. A bf16 product treats subnormal operands and results as 0.

#ifndef FR_AMX_LOAD
// A VEX instruction of the map 0F38. `third` is a register, and `prefix` is 1 for 66, 2 for F3 and
// 3 for F2.
#define FR_AMX(prefix, third, opcode, operands) \
  ".byte 0xc4, 0xe2, (15 - " #third ") * 8 + " #prefix ", " #opcode ", " operands
// The operand (%rax, %rdx), which gives the first row and the stride.
#define FR_AMX_MOVE(prefix, n, at, stride)                                                    \
  __asm__ volatile(FR_AMX(prefix, 0, 0x4b, #n " * 8 + 4, 0x10")::"a"(at), "d"((long)(stride)) \
                   : "memory")
#define FR_AMX_LOAD(n, at, stride) FR_AMX_MOVE(3, n, at, stride)                    // tileloadd
#define FR_AMX_STREAM(n, at, stride) FR_AMX_MOVE(1, n, at, stride)                  // tileloaddt1
#define FR_AMX_STORE(n, at, stride) FR_AMX_MOVE(2, n, at, stride)                   // tilestored
#define FR_AMX_ZERO(n) __asm__ volatile(FR_AMX(3, 0, 0x49, "0xc0 + " #n " * 8")::)  // tilezero
#define FR_AMX_PRODUCT(prefix, opcode, c, a, b) \
  __asm__ volatile(FR_AMX(prefix, b, opcode, "0xc0 + " #c " * 8 + " #a)::)
#define FR_AMX_ADD_BF16(c, a, b) FR_AMX_PRODUCT(2, 0x5c, c, a, b)  // tdpbf16ps
#define FR_AMX_ADD_F16(c, a, b) FR_AMX_PRODUCT(3, 0x5c, c, a, b)   // tdpfp16ps
#define FR_AMX_ADD_I8(c, a, b) FR_AMX_PRODUCT(3, 0x5e, c, a, b)    // tdpbssd

// A kernel configures its thread's registers, and releases them afterwards, so that the system need
// not save them.
FR_INLINE void fr_amx_configure(void) {
  static const struct __attribute__((aligned(64))) {
    unsigned char palette, reserved[15];
    unsigned short bytes[16];
    unsigned char rows[16];
  } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  __asm__ volatile(FR_AMX(0, 0, 0x49, "0")::"a"(&shapes) : "memory");  // ldtilecfg (%rax)
}

FR_INLINE void fr_amx_release(void) { __asm__ volatile(FR_AMX(0, 0, 0x49, "0xc0")::); }
#endif
