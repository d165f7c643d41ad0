// Whether neither of the row's neighbours, among the `live` rows, is of the row's sequence.
INLINE int is_lone(const int* sequences, long row, long live) {
  const int* const own = sequences + row;
  return !(row > 0 && own[-1] == *own) && !(row + 1 < live && own[1] == *own);
}
