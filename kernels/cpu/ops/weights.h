// Reads weights of format W in blocks of 32.

#define BLOCK 32
#define PARTS (BLOCK / LANES)  // vectors in a block
#define QUANTIZED (W >= INT8)
#define SCALE_BYTES (W == FP8 ? 1 : 2)

// Prefetches into L2, so that the weights do not evict x from L1.
INLINE void prefetch(const char* address) { __builtin_prefetch(address, 0, 2); }

INLINE const char* weight_address(const void* data, long index) {
  return (const char*)data + (W == INT4 ? index >> 1 : index * size_of(W));
}

// Rows of weights that are multiplied together, so that they share each load of x and hide each
// other's latency.
#define ROWS 4
typedef struct {
  const char* weights[ROWS];
  const float* scales[ROWS];
  Floats sums[ROWS];   // a row's dot product is the sum of its vector's lanes
  const char* stream;  // the next weights to prefetch
} Rows;

// Prefetches the next `elements` weights. Callers pass the number that they have just multiplied,
// so the prefetches stay a fixed distance ahead.
INLINE void prefetch_more(Rows* rows, long elements) {
  const char* const end = weight_address(rows->stream, elements);
  UNROLL for (long line = 0; line < end - rows->stream; line += 64) prefetch(rows->stream + line);
  rows->stream = end;
}

// The signed low nibble of each lane.
INLINE Floats low_nibbles(Ints bytes) {
#if LANES == 16
  const Floats table = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
  Floats values;
  __asm__("vpermps %2, %1, %0" : "=v"(values) : "v"(bytes), "v"(table));
  return values;
#else
  return __builtin_convertvector((Ints)((Words)bytes << 28) >> 28, Floats);
#endif
}

// Loads 2 * LANES weights from `index` on, before scaling. Only `count` of them exist. For INT4,
// the first vector has the even elements, and the second has the odd elements.
INLINE void load_pair(Floats pair[2], const void* data, long index, long count) {
  if (W == INT4) {
    const Ints bytes = widen_bytes(weight_address(data, index));
    pair[0] = low_nibbles(bytes);
    pair[1] = __builtin_convertvector(bytes >> 4, Floats);
  } else {
    pair[0] = load_some(data, index, W, count);
    pair[1] = load_some(data, index + LANES, W, count - LANES);
  }
}

INLINE void load_block(Floats parts[PARTS], const void* data, long index, long count) {
  UNROLL for (int i = 0; i < PARTS; i += 2) {
    load_pair(parts + i, data, index + i * LANES, count - i * LANES);
  }
}

// Converts `count` scales to f32. It writes whole vectors, so `out` needs room for LANES more.
INLINE void load_scales(float* out, const void* scales, long first, long count) {
  for (long i = 0; i < count; i += LANES) {
    if (W == FP8) {
      const Words bytes = padded((const char*)scales + first + i, least(count - i, LANES));
      const Words bits = ((Words)widen_bytes(&bytes) & 0xff) << 23;
      AT(Words, out + i) = bits | ((Words)(bits == 0) & 1 << 22);  // 2^-127 is subnormal
    } else {
      AT(Floats, out + i) = load_some(scales, first + i, F16, count - i);
    }
  }
}
