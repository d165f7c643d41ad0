// A decode step's RoPE, store to the KV cache and attention, for sm_90 and later.
//
// A workgroup takes one row, and HEADS of the query heads that share a KV head. The keys come in
// tiles of 16, and in each round every warp takes TILES of those. A lane loads its part of a tile
// straight into the registers that mma.sync reads. The first round is loaded while earlier kernels
// still run, so after the wait only the row's own projection is still to come.
//
// Rounds go in turn to the SPLITS workgroups of a cluster, and the first of those merges their
// results through distributed shared memory. So a long context needs no second dispatch, and with a
// short one the other workgroups leave at once.
//
// Options: the types X, W (of the caches), NORM and OUT; NORMED; BY_ROW, if `positions` is given;
// PAGE, which is 0 for a dense cache; DIM; SHARING, the query heads for each KV head; and THREADS,
// HEADS, TILES and SPLITS. The caches start on a multiple of 16 bytes.

constexpr int kWarps = THREADS / 32, kTileKeys = 16, kRoundTiles = kWarps * TILES;
constexpr int kParts = (SHARING + HEADS - 1) / HEADS;  // workgroups for the heads of one KV head
constexpr int kNewKey = HEADS, kNewValue = HEADS + 1;  // rows of `Staged`, after the queries
constexpr int kTeam = 8, kPairs = DIM / 2 / kTeam;  // lanes that rotate a head, and pairs of each
constexpr int kRun = DIM % 64 ? 4 : 8, kRuns = DIM / (8 * kRun);  // a lane's elements of a value
constexpr FrHalf kHalf = W == F16 ? kFrF16 : kFrBf16;
constexpr FrOperands kOperands = W == F16 ? kFrOfF16 : kFrOfBf16;
constexpr f32 kLowest = -0x1.fffffep127f;

static_assert(DIM % 32 == 0 && PAGE % kTileKeys == 0, "a tile is whole steps, inside one page");
static_assert(HEADS <= 8, "the queries are the upper half of mma.sync's rows");
static_assert((HEADS + 2) * kTeam <= THREADS, "each head needs a team");

// In the order of _SITES in ops/_cuda_attention.py.
enum Site : u32 { kAngles = 1, kPositions, kSequences, kPages };

using Eight = FrVector<u32, 4>;  // 16-bit elements
using Run = FrVector<u32, kRun / 2>;

// The new row in the caches' type. The pitch is padded against bank conflicts.
struct alignas(16) Staged {
  u16 heads[HEADS + 2][DIM + 32];
};

// A lane has 8 of every 32 elements of two keys, since the order of a dot product's terms is free.
struct KeyTile {
  Eight keys[2][DIM / 32];

  static __device__ int key_of(int n) { return 8 * n + lane_row(); }
  __device__ void load(int n, const u16* key, bool is_seen) {
    FR_UNROLL for (int c = 0; c < DIM / 32; ++c) {
      keys[n][c] = is_seen ? reinterpret_cast<const Eight*>(key)[4 * c + lane_quarter()] : Eight{};
    }
  }
  static constexpr int kEach = 2;
};

// A lane has an eighth of each of the four values whose weights the first product gives it.
struct ValueTile {
  Run values[4][kRuns];

  static __device__ int key_of(int n) { return n / 2 * 8 + 2 * lane_quarter() + n % 2; }
  __device__ void load(int n, const u16* value, bool is_seen) {
    FR_UNROLL for (int r = 0; r < kRuns; ++r) {
      values[n][r] = is_seen ? reinterpret_cast<const Run*>(value)[8 * r + lane_row()] : Run{};
    }
  }
  static constexpr int kEach = 4;
};

// The keys that a row sees, and where they lie.
struct Context {
  int begin, position;
  const i32* pages;
  u32 page_count;
  FrFault<u32> fault;

  // The slot of `key` in its KV head, or -1 if its page is bad.
  __device__ int slot_of(int key) {
    if (!PAGE) return key;
    constexpr u32 kPage = PAGE ? PAGE : 1;
    const u32 page = pages[key / kPage];
    return fr_check(fault, kPages, page, page_count) ? int(page * kPage + key % kPage) : -1;
  }
};

// A warp's tiles of one round.
struct Round {
  int first_key, slots[TILES];

  __device__ int key_of(int tile) const { return first_key + tile * kWarps * kTileKeys; }
};

FR_INLINE Round find_round(Context& context, int first_key) {
  Round round = {first_key};
  FR_UNROLL for (int t = 0; t < TILES; ++t) {
    round.slots[t] = round.key_of(t) <= context.position ? context.slot_of(round.key_of(t)) : -1;
  }
  return round;
}

// Loads the keys before the row's own, and gives zeros for those that the row does not see.
template <class Tile>
FR_INLINE void load_round(Tile (&tiles)[TILES], const u16* cache, const Round& round,
                          const Context& context) {
  FR_UNROLL for (int t = 0; t < TILES; ++t) {
    FR_UNROLL for (int n = 0; n < Tile::kEach; ++n) {
      const int within = Tile::key_of(n), key = round.key_of(t) + within;
      const bool is_seen = round.slots[t] >= 0 && key >= context.begin && key < context.position;
      tiles[t].load(n, cache + (round.slots[t] + within) * DIM, is_seen);
    }
  }
}

template <class Tile>
FR_INLINE void insert_own(Tile& tile, int within, const u16* staged) {
  if (u32(within) >= kTileKeys) return;
  FR_UNROLL for (int n = 0; n < Tile::kEach; ++n) {
    if (Tile::key_of(n) == within) tile.load(n, staged, true);
  }
}

// What a team needs to turn its head, beside the head itself. A lane's pairs are kTeam apart.
struct Rotation {
  f32 cos[kPairs], sin[kPairs], gains[2][kPairs];
};

FR_INLINE Rotation load_rotation(const f32* cos, const f32* sin, const void* norm) {
  Rotation rotation;
  FR_UNROLL for (int p = 0; p < kPairs; ++p) {
    const int i = p * kTeam + threadIdx.x % kTeam;
    rotation.cos[p] = cos[i], rotation.sin[p] = sin[i];
    FR_UNROLL for (int half = 0; half < 2 * NORMED; ++half) {
      rotation.gains[half][p] = load<NORM>(norm, half * DIM / 2 + i);
    }
  }
  return rotation;
}

// Whole warps call this. A value is only rounded.
FR_INLINE void stage_head(u16* staged, const void* head, const Rotation& rotation, f32 eps,
                          bool is_value) {
  f32 x[2][kPairs], squares = 0;
  FR_UNROLL for (int n = 0; n < 2 * kPairs; ++n) {
    const f32 element = x[n / kPairs][n % kPairs] = load<X>(head, n * kTeam + threadIdx.x % kTeam);
    squares = fmaf(element, element, squares);
  }
  FR_UNROLL for (int d = NORMED * kTeam / 2; d; d /= 2) squares += __shfl_xor_sync(~0u, squares, d);
  const f32 scale = rsqrtf(squares * (1.f / DIM) + eps);
  FR_UNROLL for (int p = 0; p < kPairs; ++p) {
    const f32 low = NORMED ? x[0][p] * scale * rotation.gains[0][p] : x[0][p];
    const f32 high = NORMED ? x[1][p] * scale * rotation.gains[1][p] : x[1][p];
    const f32 cos = rotation.cos[p], sin = rotation.sin[p];
    const u32 pair = is_value
                         ? fr_round_pair<kHalf>(x[0][p], x[1][p])
                         : fr_round_pair<kHalf>(low * cos - high * sin, high * cos + low * sin);
    const int i = p * kTeam + threadIdx.x % kTeam;
    staged[i] = pair, staged[i + DIM / 2] = pair >> 16;
  }
}

// A warp's online softmax. A lane has a quarter of the sums and of the total of its row's query.
struct Softmax {
  f32 peak = kLowest, total = 0;
  f32 sums[kRuns][kRun][2] = {};
};

// Adds 16 terms to the sums of the upper 8 rows.
FR_INLINE void add_products(f32* sums, u32 a0, u32 a1, u32 b0, u32 b1) {
  f32 unused[2] = {};
  fr_mma_step<kOperands>(sums, unused, {{a0, 0, a1, 0}}, b0, b1);
}

// Gives the lane the weights of the keys `ValueTile::key_of`, as pairs, and rescales `softmax`.
FR_INLINE void weigh(u32 (&weights)[TILES][2], Softmax& softmax, const KeyTile (&tiles)[TILES],
                     const u16* query, const Round& round, const Context& context, f32 scale) {
  f32 scores[TILES][4] = {};
  FR_UNROLL for (int c = 0; c < DIM / 32; ++c) {
    const Eight q = reinterpret_cast<const Eight*>(query)[4 * c + lane_quarter()];
    FR_UNROLL for (int n = 0; n < 4 * TILES; ++n) {
      const int t = n / 2 % TILES, half = n % 2, step = 2 * (n / (2 * TILES));
      const Eight& k = tiles[t].keys[half][c];
      add_products(scores[t] + 2 * half, q.at[step], q.at[step + 1], k.at[step], k.at[step + 1]);
    }
  }
  const f32 minus_infinity = fr_from_bits(0xff800000);
  f32 peak = softmax.peak;
  FR_UNROLL for (int n = 0; n < 4 * TILES; ++n) {
    const int key = round.key_of(n / 4) + ValueTile::key_of(n % 4);
    f32& score = scores[n / 4][n % 4];
    score = key >= context.begin && key <= context.position ? score * scale : minus_infinity;
    peak = fmaxf(peak, score);
  }
  FR_UNROLL for (int d = 1; d < 4; d *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, d));
  const f32 decay = __expf(softmax.peak - peak);
  softmax.peak = peak, softmax.total *= decay;
  FR_UNROLL for (int n = 0; n < DIM / 4; ++n) softmax.sums[n / 2 / kRun][n / 2 % kRun][n % 2] *=
      decay;
  FR_UNROLL for (int n = 0; n < 2 * TILES; ++n) {
    const f32* const pair = scores[n / 2] + n % 2 * 2;
    const f32 low = __expf(pair[0] - peak), high = __expf(pair[1] - peak);
    softmax.total += low + high;
    weights[n / 2][n % 2] = fr_round_pair<kHalf>(low, high);
  }
}

FR_INLINE void add_values(Softmax& softmax, const u32 (&weights)[2], const ValueTile& tile) {
  FR_UNROLL for (int n = 0; n < kRuns * kRun; ++n) {
    const int run = n / kRun, word = n % kRun / 2, halves = n % 2 ? 0x7632 : 0x5410;
    const auto& v = tile.values;
    add_products(softmax.sums[run][n % kRun], weights[0], weights[1],
                 __byte_perm(v[0][run].at[word], v[1][run].at[word], halves),
                 __byte_perm(v[2][run].at[word], v[3][run].at[word], halves));
  }
}

// A softmax over some of the keys, before its division.
struct alignas(16) Partial {
  f32 sums[HEADS][DIM + 4], peaks[HEADS], totals[HEADS];
};

FR_INLINE void publish(Partial& partial, const Softmax& softmax) {
  f32 total = softmax.total;
  FR_UNROLL for (int d = 1; d < 4; d *= 2) total += __shfl_xor_sync(~0u, total, d);
  const int head = lane_row();
  if (head >= HEADS) return;
  partial.peaks[head] = softmax.peak, partial.totals[head] = total;
  FR_UNROLL for (int n = 0; n < 2 * kRuns * kRun; ++n) {
    const int run = n / kRun / 2, column = n / kRun % 2;
    partial.sums[head][(8 * run + 2 * lane_quarter() + column) * kRun + n % kRun] =
        softmax.sums[run][n % kRun][column];
  }
}

struct Merged {
  f32 sum, peak, total;
};

// One element of a head, over the first `count` of `partial_of(0)` to `partial_of(Most - 1)`.
template <int Most, class PartialOf>
FR_INLINE Merged merge(PartialOf partial_of, int count, int head, int i) {
  Merged parts[Most], whole = {0, kLowest, 0};
  FR_UNROLL for (int n = 0; n < Most; ++n) {
    const Partial& partial = partial_of(n);
    parts[n] = n < count ? Merged{partial.sums[head][i], partial.peaks[head], partial.totals[head]}
                         : Merged{0, kLowest, 0};
    whole.peak = fmaxf(whole.peak, parts[n].peak);
  }
  FR_UNROLL for (const Merged& part : parts) {
    const f32 factor = __expf(part.peak - whole.peak);
    whole.sum = fmaf(part.sum, factor, whole.sum);
    whole.total = fmaf(part.total, factor, whole.total);
  }
  return whole;
}

// The grid's axes are the splits, the workgroups of a row, and the rows.
extern "C" __global__ void FR_CLUSTER __launch_bounds__(THREADS)
    ENTRY(const void* qkv, const f32* cos, const f32* sin, const void* q_norm, const void* k_norm,
          const i32* positions, const i32* page_table, u16* keys, u16* values, void* out, int start,
          f32 eps, f32 scale, int window, u32 angles, u32 capacity, u32 slots, u32 sequences,
          int live_rows, const __grid_constant__ FrLaunch launch) {
  __shared__ Staged staged;
  __shared__ Partial of_warps[kWarps], of_group;
  fr_launch_successors();
  const int split = blockIdx.x, kv_head = blockIdx.y / kParts, kv_heads = gridDim.y / kParts;
  const int row = blockIdx.z, warp = threadIdx.x / 32;
  const int first_head = blockIdx.y % kParts * HEADS, heads = min(HEADS, SHARING - first_head);
  if (row >= live_rows) return fr_await_predecessors();

  // 1. Find the row's keys. The first split always waits, which keeps waiting transitive.
  const int position = BY_ROW ? positions[row] : start + row;
  constexpr u32 kPage = PAGE ? PAGE : 1;
  Context context = {0, position, page_table + row * (capacity / kPage), slots / kPage};
  if (!fr_check(context.fault, kAngles, u32(position), angles) ||
      !fr_check(context.fault, kPositions, u32(position), capacity) ||
      !fr_check(context.fault, kSequences, u32(row), sequences)) {
    fr_await_predecessors();
    return fr_report(launch, context.fault);
  }
  context.begin = max(position - window + 1, 0);
  const int first_tile = context.begin / kTileKeys;
  const int rounds = (position / kTileKeys - first_tile) / kRoundTiles + 1;
  if (split >= rounds) return;

  // 2. Load all that earlier kernels do not write.
  keys += kv_head * slots * DIM, values += kv_head * slots * DIM;
  Round round = find_round(context, (first_tile + split * kRoundTiles + warp) * kTileKeys);
  const int own_slot = context.slot_of(position);
  // Spare teams repeat the last, since the norm shuffles over whole warps.
  const int team = min(threadIdx.x / kTeam, kNewValue);
  const bool stages = warp * (32 / kTeam) <= kNewValue;
  Rotation rotation;
  if (stages) {
    const int angle = position * (DIM / 2);
    rotation = load_rotation(cos + angle, sin + angle, team < HEADS ? q_norm : k_norm);
  }
  KeyTile key_tiles[TILES];
  ValueTile value_tiles[TILES];
  load_round(key_tiles, keys, round, context);
  load_round(value_tiles, values, round, context);
  const int source = team < HEADS ? kv_head * SHARING + first_head + min(team, heads - 1)
                                  : (SHARING + team - HEADS) * kv_heads + kv_head;
  const u8* const head = address_of<X>(qkv, (row * (SHARING + 2) * kv_heads + source) * DIM);
  const int first_output = ((row * kv_heads + kv_head) * SHARING + first_head) * DIM;
  fr_await_predecessors();

  // 3. Rotate the new row, and go through the keys. A round's registers are loaded again as soon as
  // their product has read them.
  if (stages) stage_head(staged.heads[team], head, rotation, eps, team == kNewValue);
  __syncthreads();
  Softmax softmax;
  const u16* const query = staged.heads[min(lane_row(), HEADS - 1)];
#pragma unroll 1
  while (round.first_key <= position) {
    const Round next = find_round(context, round.first_key + SPLITS * kRoundTiles * kTileKeys);
    const bool has_next = next.first_key <= position;
    FR_UNROLL for (int t = 0; t < TILES; ++t) {
      insert_own(key_tiles[t], position - round.key_of(t), staged.heads[kNewKey]);
    }
    u32 weights[TILES][2];
    weigh(weights, softmax, key_tiles, query, round, context, scale);
    if (has_next) load_round(key_tiles, keys, next, context);
    FR_UNROLL for (int t = 0; t < TILES; ++t) {
      insert_own(value_tiles[t], position - round.key_of(t), staged.heads[kNewValue]);
      add_values(softmax, weights[t], value_tiles[t]);
    }
    if (has_next) load_round(value_tiles, values, next, context);
    round = next;
  }
  publish(of_warps[warp], softmax);
  __syncthreads();

  // 4. Merge the warps, and then the splits.
  const bool is_split = SPLITS > 1 && rounds > 1;
  for (int n = threadIdx.x; n < heads * DIM; n += THREADS) {
    const int h = n / DIM, i = n % DIM;
    const Merged m = merge<kWarps>([&](int w) -> Partial& { return of_warps[w]; }, kWarps, h, i);
    if (is_split) {
      of_group.sums[h][i] = m.sum, of_group.peaks[h] = m.peak, of_group.totals[h] = m.total;
    } else {
      store<OUT>(out, first_output + n, __fdividef(m.sum, m.total));
    }
  }
  if (is_split) {
    cluster_barrier();
    const auto partial_of = [&](int s) -> const Partial& { return *in_cluster(&of_group, s); };
    for (int n = threadIdx.x; split == 0 && n < heads * DIM; n += THREADS) {
      const Merged m = merge<SPLITS>(partial_of, rounds, n / DIM, n % DIM);
      store<OUT>(out, first_output + n, __fdividef(m.sum, m.total));
    }
    leave_cluster();
  }

  // 5. Store the new key and value, which no workgroup has read from the cache.
  if (split == 0 && first_head == 0 && own_slot >= 0 && threadIdx.x < DIM / 4) {
    const int is_value = threadIdx.x / (DIM / 8), at = threadIdx.x % (DIM / 8);
    reinterpret_cast<Eight*>((is_value ? values : keys) + own_slot * DIM)[at] =
        reinterpret_cast<const Eight*>(staged.heads[kNewKey + is_value])[at];
  }
  fr_report(launch, context.fault);
}
