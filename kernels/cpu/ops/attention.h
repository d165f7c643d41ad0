// What attend.c and attend_rows.c share: the entry, and where a row finds its keys.
// AttentionProblem in ops/_problems.py describes the arguments.
//
// A position, sequence or page that is out of range is clamped, and another dispatch reports it.
//
// Options: the types Q, CACHE and OUT; DIM, the head's length; PAGED, HAS_POSITIONS and
// HAS_SEQUENCES.

#define HEAD_BYTES (DIM * size_of(CACHE))

typedef struct {
  const void* q;
  char *keys, *values;
  const int *positions, *page_table, *sequences;
  void* out;
  float scale;
  int position, step, window;
  int live, kv_heads, sharing, splits;
  int slots, page_size, table_rows, table_columns;
  const void *cos, *sin, *q_norm, *k_norm;  // these are for rope.h
  float eps;
  int angle_rows;
} Problem;

// Each kernel divides one batch entry's live rows into tasks.
INLINE long count_tasks(const Problem* p);
INLINE void run_task(const Problem* p, long task);

INLINE long clamp_below(long x, long end) { return x < 0 ? 0 : least(x, end - 1); }

INLINE long position_of(const Problem* p, long row) {
  return (HAS_POSITIONS ? p->positions[row] : p->position) + row * p->step;
}

INLINE long last_seen(const Problem* p, long row) {
  const long capacity = PAGED ? (long)p->table_columns * p->page_size : p->slots;
  return clamp_below(position_of(p, row), capacity);
}

INLINE long first_seen(const Problem* p, long last) {
  return last < p->window ? 0 : last - p->window + 1;
}

INLINE long page_of(const Problem* p, long row, long column) {
  const long sequence = clamp_below(HAS_SEQUENCES ? p->sequences[row] : row, p->table_rows);
  return p->page_table[sequence * p->table_columns + column];
}

INLINE int is_page(const Problem* p, long page) {
  return page >= 0 && page * p->page_size < p->slots;
}

// offsets[i] gets the bytes from the start of a cache to the row's position `first + i`, for
// `count` positions. The last of them fills the rest of `room`.
INLINE void locate(long* offsets, long room, const Problem* p, long row, long kv_head, long first,
                   long count) {
  unsigned column = PAGED ? (unsigned)first / p->page_size : 0;
  long i = 0;
  for (long within = first - (long)column * p->page_size; i < count; ++column, within = 0) {
    const long page = PAGED ? page_of(p, row, column) : 0;
    const long slot = kv_head * p->slots + (is_page(p, page) ? page * p->page_size : 0) + within;
    const long end = PAGED ? least(count, i + p->page_size - within) : count;
    for (long offset = slot * HEAD_BYTES; i < end; ++i, offset += HEAD_BYTES) offsets[i] = offset;
  }
  for (; i < room; ++i) offsets[i] = offsets[count - 1];
}

// The workgroups along axis 0 share the tasks evenly, whatever the limit. Axis 1 is the batch.
void ENTRY(const char* q, char* keys, char* values, const int* positions, const int* page_table,
           const int* sequences, const void* cos, const void* sin, const void* q_norm,
           const void* k_norm, char* out, float scale, int position, int step, int window, int rows,
           int live_rows, int kv_heads, int sharing, int splits, int slots, int page_size,
           int table_rows, int table_columns, float eps, int angle_rows, const FrGroup* group) {
  const long entry = group->id[1], queries = entry * rows * kv_heads * sharing;
  const long cache = entry * kv_heads * slots * HEAD_BYTES;
  const Problem p = {
      .q = q + queries * DIM * size_of(Q),
      .keys = keys + cache,
      .values = values + cache,
      .positions = positions + (HAS_POSITIONS ? entry * rows : 0),
      .page_table = page_table,
      .sequences = sequences,
      .out = out + queries * (splits > 1 ? splits * (DIM + 2) : DIM) * size_of(OUT),
      .scale = scale,
      .position = position,
      .step = step,
      .window = window,
      .live = live_rows,
      .kv_heads = kv_heads,
      .sharing = sharing,
      .splits = splits,
      .slots = slots,
      .page_size = page_size,
      .table_rows = table_rows,
      .table_columns = table_columns,
      .cos = cos,
      .sin = sin,
      .q_norm = q_norm,
      .k_norm = k_norm,
      .eps = eps,
      .angle_rows = angle_rows,
  };
  const long tasks = count_tasks(&p), end = tasks * (group->id[0] + 1) / group->count[0];
  for (long task = tasks * group->id[0] / group->count[0]; task < end; ++task) run_task(&p, task);
}
