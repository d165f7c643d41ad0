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
  const char *keys, *values;
  const int *positions, *page_table, *sequences;
  void* out;
  float scale;
  int position, step, window;
  int rows, live, kv_heads, sharing, splits;
  int slots, page_size, table_rows, table_columns;
} Problem;

// Each kernel divides one batch entry's live rows into tasks.
INLINE long count_tasks(const Problem* p);
INLINE void run_task(const Problem* p, long task);

INLINE long clamp_below(long x, long end) { return x < 0 ? 0 : least(x, end - 1); }

INLINE long last_seen(const Problem* p, long row) {
  const long capacity = PAGED ? (long)p->table_columns * p->page_size : p->slots;
  return clamp_below((HAS_POSITIONS ? p->positions[row] : p->position) + row * p->step, capacity);
}

INLINE long first_seen(const Problem* p, long last) {
  return last < p->window ? 0 : last - p->window + 1;
}

// Whether neither of the row's neighbours is of the row's sequence.
INLINE int is_lone(const Problem* p, long row) {
  const int* const own = p->sequences + row;
  return !(row > 0 && own[-1] == *own) && !(row + 1 < p->live && own[1] == *own);
}

// offsets[i] gets the bytes from the start of a cache to the row's position `first + i`, for
// `count` positions. The last of them fills the rest of `room`.
INLINE void locate(long* offsets, long room, const Problem* p, long row, long kv_head, long first,
                   long count) {
  const long sequence =
      PAGED ? clamp_below(HAS_SEQUENCES ? p->sequences[row] : row, p->table_rows) : 0;
  unsigned column = PAGED ? (unsigned)first / p->page_size : 0;
  long i = 0;
  for (long within = first - (long)column * p->page_size; i < count; ++column, within = 0) {
    const long page = PAGED ? p->page_table[sequence * p->table_columns + column] : 0;
    const long start = page * p->page_size;
    const long slot = kv_head * p->slots + (start >= 0 && start < p->slots ? start : 0) + within;
    const long end = PAGED ? least(count, i + p->page_size - within) : count;
    for (long offset = slot * HEAD_BYTES; i < end; ++i, offset += HEAD_BYTES) offsets[i] = offset;
  }
  for (; i < room; ++i) offsets[i] = offsets[count - 1];
}

// The workgroups along axis 0 share the tasks evenly, whatever the limit. Axis 1 is the batch.
void ENTRY(const char* q, const char* keys, const char* values, const int* positions,
           const int* page_table, const int* sequences, char* out, float scale, int position,
           int step, int window, int rows, int live_rows, int kv_heads, int sharing, int splits,
           int slots, int page_size, int table_rows, int table_columns, const FrGroup* group) {
  const long entry = group->id[1], queries = entry * rows * kv_heads * sharing;
  const long cache = entry * kv_heads * slots * HEAD_BYTES;
  const Problem p = {
      .q = q + queries * DIM * size_of(Q),
      .keys = keys + cache,
      .values = values + cache,
      .positions = positions + (HAS_POSITIONS ? entry * rows : 0),
      page_table,
      sequences,
      .out = out + queries * (splits > 1 ? splits * (DIM + 2) : DIM) * size_of(OUT),
      scale,
      position,
      step,
      window,
      rows,
      .live = live_rows,
      kv_heads,
      sharing,
      splits,
      slots,
      page_size,
      table_rows,
      table_columns,
  };
  const long tasks = count_tasks(&p), end = tasks * (group->id[0] + 1) / group->count[0];
  for (long task = tasks * group->id[0] / group->count[0]; task < end; ++task) run_task(&p, task);
}
