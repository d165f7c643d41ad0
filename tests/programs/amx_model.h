// AMX's instructions in plain C, in place of kernels/cpu/amx_instructions.h, for a host without
// them.

typedef union {
  unsigned short halves[32];
  signed char bytes[64];
  float floats[16];
  int ints[16];
} ModelRow;

static __thread ModelRow model_registers[8][16];
static __thread int model_is_configured;

static void fr_amx_configure(void) { model_is_configured = 1; }
static void fr_amx_release(void) { model_is_configured = 0; }

static __attribute__((noinline)) void model_move(int n, char* at, long stride, int stores) {
  if (!model_is_configured) __builtin_trap();
  for (int r = 0; r < 16; ++r, at += stride) {
    char* const row = (char*)&model_registers[n][r];
    __builtin_memcpy(stores ? at : row, stores ? row : at, sizeof(ModelRow));
  }
}

static float model_float(unsigned bits, int is_bfloat) {
  if (!is_bfloat) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? __builtin_nanf("") : __builtin_inff())
                       : exponent     ? (1024 + fraction) * 0x1p-25f * (1 << exponent)
                                      : fraction * 0x1p-24f;
    return bits >> 15 ? -size : size;
  }
  const unsigned wide = bits & 0x7f80 ? bits << 16 : 0;
  return *(const float*)&wide;
}

static __attribute__((noinline)) void model_add(int is_integer, int is_bfloat, int c, int a,
                                                int b) {
  const int per_word = is_integer ? 4 : 2;
  for (int r = 0; r < 16; ++r) {
    for (int k = 0; k < 16 * per_word; ++k) {
      for (int column = 0; column < 16; ++column) {
        const ModelRow *left = &model_registers[a][r], *right = &model_registers[b][k / per_word];
        const int at = column * per_word + k % per_word;
        if (is_integer) {
          model_registers[c][r].ints[column] += left->bytes[k] * right->bytes[at];
        } else {
          model_registers[c][r].floats[column] +=
              model_float(left->halves[k], is_bfloat) * model_float(right->halves[at], is_bfloat);
        }
      }
    }
  }
}

#define FR_AMX_LOAD(n, at, stride) model_move(n, (char*)(at), stride, 0)
#define FR_AMX_STREAM FR_AMX_LOAD
#define FR_AMX_STORE(n, at, stride) model_move(n, (char*)(at), stride, 1)
#define FR_AMX_ZERO(n) __builtin_memset(model_registers[n], 0, sizeof model_registers[n])
#define FR_AMX_ADD_BF16(c, a, b) model_add(0, 1, c, a, b)
#define FR_AMX_ADD_F16(c, a, b) model_add(0, 0, c, a, b)
#define FR_AMX_ADD_I8(c, a, b) model_add(1, 0, c, a, b)
