KERNEL mean_grad(Index count, Out dx, In dy) {
  Index i = thread_index();
  if (i < count) dx[i] = dy[0] / T(count);
}
