// X is [rows, WIDTH]. A block takes LANES neighbouring columns of one sequence, and its threads
// share out the rows, so that a long sequence is not left to one thread.

enum { SUM, AVERAGE, MAX, FIRST, LAST };
constexpr Index TILES = (WIDTH + LANES - 1) / LANES;

struct Column {
  Index column, first, end, pooled;
  bool filled;  // false beyond the last column, where a thread stays only for the reductions

  __device__ explicit Column(Ids offsets) {
    Index sequence = blockIdx.x;
    column = peel<TILES>(sequence) * LANES + threadIdx.x % LANES;
    first = offsets[sequence];
    end = column < WIDTH ? offsets[sequence + 1] : first;
    pooled = sequence * WIDTH + column;
    filled = first < end;
  }

  __device__ Index at(Index row) const { return row * WIDTH + column; }
  __device__ Index chosen_end() const { return KIND == FIRST ? first : end - 1; }

  // `visit` gets each of this thread's rows.
  template <class Visit> __device__ void each(Visit visit) const {
    for (Index row = first + threadIdx.x / LANES; row < end; row += THREADS / LANES) visit(row);
  }
};

KERNEL sequence_pool(Out y, In x, Ids offsets) {
  Column c(offsets);
  T result = KIND == MAX ? LOWEST : 0;
  if (KIND == FIRST || KIND == LAST) {
    if (c.filled) result = x[c.at(c.chosen_end())];
  } else if (KIND == MAX) {
    c.each([&](Index row) { result = maximum(result, x[c.at(row)]); });
    result = combine<LANES, THREADS>(result, maximum);
  } else {
    Sum own;
    c.each([&](Index row) { own.add(x[c.at(row)]); });
    result = combine<LANES, THREADS>(own.total, plus);
  }
  if (threadIdx.x < LANES && c.column < WIDTH)
    y[c.pooled] = !c.filled ? 0 : KIND == AVERAGE ? result / T(c.end - c.first) : result;
}

KERNEL sequence_pool_grad(Out dx, In x, In y, In dy, Ids offsets) {
  Column c(offsets);
  Index winner = KIND == MAX ? c.end : c.chosen_end();
  if (KIND == MAX) {
    c.each([&](Index row) {
      if (x[c.at(row)] == y[c.pooled]) winner = lesser(winner, row);
    });
    winner = combine<LANES, THREADS>(winner, lesser);
  }
  if (!c.filled) return;
  T share = KIND == AVERAGE ? dy[c.pooled] / T(c.end - c.first) : dy[c.pooled];
  c.each([=](Index row) {
    dx[c.at(row)] = KIND == SUM || KIND == AVERAGE || row == winner ? share : 0;
  });
}
