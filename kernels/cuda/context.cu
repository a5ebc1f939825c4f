// X is [rows, WIDTH] and Out is [rows, LENGTH, WIDTH]. Block j of row t is row t + START + j.

constexpr Index BEFORE = START < 0 ? -START : 0;  // the rows of padding that precede a sequence

// padding may be null, for zeros.
KERNEL context(Index count, Out out, In x, In padding, Ids offsets, Ids owner) {
  Index i = thread_index(), row = i;
  if (i >= count) return;
  Index column = peel<WIDTH>(row), block = peel<LENGTH>(row), source = row + START + block;
  Index first = offsets[owner[row]], end = offsets[owner[row] + 1];
  Index overhang = source - (source < first ? first : end);
  if (first <= source && source < end)
    out[i] = x[source * WIDTH + column];
  else
    out[i] = padding ? padding[(BEFORE + overhang) * WIDTH + column] : 0;
}

// The sum of the blocks that the rows from first to end copied from this row, real or padding.
__device__ inline T copies_of(Index row, Index column, In dout, Index first, Index end) {
  T sum = 0;
  for (Index block = 0; block < LENGTH; block++) {
    Index reader = row - START - block;
    if (first <= reader && reader < end) sum += dout[(reader * LENGTH + block) * WIDTH + column];
  }
  return sum;
}

KERNEL context_data_grad(Index count, Out dx, In dout, Ids offsets, Ids owner) {
  Index i = thread_index(), row = i;
  if (i >= count) return;
  Index column = peel<WIDTH>(row);
  dx[i] = copies_of(row, column, dout, offsets[owner[row]], offsets[owner[row] + 1]);
}

// Each element of the padding is a channel, with one term for each sequence.
KERNEL context_weight_grad(Index sequences, Out dpadding, In dout, Ids offsets) {
  sum_by_channel<1>(sequences, dpadding, [=](Index, Index sequence, Index row) {
    Index column = peel<WIDTH>(row), first = offsets[sequence], end = offsets[sequence + 1];
    return copies_of(row - BEFORE + (row < BEFORE ? first : end), column, dout, first, end);
  });
}
