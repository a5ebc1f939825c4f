// X is seen as [outer, CHANNELS, INNER], with one alpha for each channel.

__device__ inline Index channel_of(Index i) {
  peel<INNER>(i);
  return peel<CHANNELS>(i);
}

KERNEL prelu(Index count, Out y, In x, In alpha) {
  Index i = thread_index();
  if (i < count) y[i] = prelu_value(x[i], alpha[channel_of(i)]);
}

KERNEL prelu_data_grad(Index count, Out dx, In x, In alpha, In dy) {
  Index i = thread_index();
  if (i < count) dx[i] = prelu_dx(x[i], alpha[channel_of(i)], dy[i]);
}

// Both gradients in one pass over x and dy. dx may be null.
KERNEL prelu_grads(Index terms, Out dalpha, Out dx, In x, In alpha, In dy) {
  sum_by_channel<INNER>(terms, dalpha, [=](Index i, Index, Index channel) {
    T value = x[i], gradient = dy[i];
    if (dx) dx[i] = prelu_dx(value, alpha[channel], gradient);
    return prelu_dalpha(value, gradient, 0);
  });
}
