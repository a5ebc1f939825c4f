KERNEL softmax_loss(Index rows, In x, Ids labels, Out loss) {
  Row row(rows);
  Softmax softmax(row, x);
  if (row.leads) {
    T logit = x[row.number * WIDTH + labels[row.number]];
    loss[row.number] = log(softmax.total) - (logit - softmax.top);
  }
}

KERNEL softmax_loss_grad(Index rows, In x, Ids labels, In dloss, Out dx) {
  Row row(rows);
  Softmax softmax(row, x);
  row.each([=](Index i) {
    bool labelled = i == row.number * WIDTH + labels[row.number];
    dx[i] = (softmax(x[i]) - T(labelled)) * dloss[row.number];
  });
}
