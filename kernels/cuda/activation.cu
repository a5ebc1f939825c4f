KERNEL softmax_rows(Index rows, In x, Out y) {
  Row row(rows);
  Softmax softmax(row, x);
  row.each([=](Index i) { y[i] = softmax(x[i]); });
}

KERNEL softmax_rows_grad(Index rows, In y, In dy, Out dx) {
  Row row(rows);
  T overlap = row.sum([=](Index i) { return y[i] * dy[i]; });
  row.each([=](Index i) { dx[i] = y[i] * (dy[i] - overlap); });
}
